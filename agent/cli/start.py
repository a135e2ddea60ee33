import signal

from debug_agent.agent.cli.options import ConfigFile
from debug_agent.agent.cli.output import set_up_logging
from debug_agent.agent.errors import StoreError
from debug_agent.protos.address import Address


def start(config: ConfigFile) -> None:
    """Run the agent in the foreground, until SIGTERM, Ctrl-C or `stop`.

    Use it for programs that call adapters.attach(). Before it ends, it stores what has arrived.
    """
    import asyncio

    from debug_agent.agent.config.loader import load

    loaded, address = load(config), Address.from_environment()

    from debug_agent.agent.daemon.server import serve
    from debug_agent.agent.daemon.service import Service

    def ready(service: Service) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, service.stop_wanted.set)

    set_up_logging(daemon=True)
    if error := asyncio.run(serve(loaded, address, ready)).store_error:
        raise StoreError(f"{error}; ranks that still run keep those records for the next agent")
