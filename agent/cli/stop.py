from debug_agent.agent.cli.agents import absent, ask
from debug_agent.agent.cli.output import say
from debug_agent.agent.errors import StoreError
from debug_agent.protos.address import Address


def stop() -> None:
    """Stop the agent, once it has stored what it has received. Training goes on."""
    status = ask(Address.from_environment(), stop=True)
    if status is None:
        raise absent("there is nothing to stop")
    if status.store_error:
        raise StoreError(f"the agent has stopped, but {status.store_error}")
    say(f"stopped the agent (pid {status.pid}); its store is {status.store}")
