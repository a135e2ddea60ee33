"""Carries out `debug-agent attach` in a program that is already running.

The command calls `carry_out` by name, and may be of another release, so keep its signature.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from debug_agent.adapters.core.base import switches
from debug_agent.adapters.core.base.guard import is_from_signal_handler
from debug_agent.adapters.core.session import session
from debug_agent.protos.address import Address

IN_LOCKSTEP = (
    "all hosts of this job must compile the same program, so they cannot change one by one; "
    "start it under `debug-agent run`, and edit the config to switch probes on and off"
)


def carry_out(request: Mapping[str, Any], answer: Callable[..., None]) -> None:
    """Runs on the main thread, outside any framework. It raises only what a signal handler does."""
    before = session.runtime
    try:
        result = _detach() if request["action"] == "detach" else _attach(request)
    except BaseException as error:
        if session.runtime is not before:
            _close()
        answer(refusal=f"{type(error).__name__}: {error}")
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            raise
    else:
        answer(**result)


def _attach(request: Mapping[str, Any]) -> dict[str, str]:
    if (current := session.runtime) is not None and not current.steps.closed:
        done = "already attached"
        if current.link is not None and not current.link.connected:  # it is waiting for an agent
            current.link.address, done = Address.parse(request["address"]), "attached"
        return {"done": done, "run": current.resolver.identity.run}
    if switches.is_on(switches.DISABLE):
        return {"refusal": f"it was started with {switches.DISABLE} set; start it without"}
    if _is_one_of_several_jax_hosts():  # asked first, since JAX's adapter drops what is compiled
        return {"refusal": IN_LOCKSTEP}
    runtime = session.open(request["run"])
    runtime.address = Address.parse(request["address"])
    if not (refusal := IN_LOCKSTEP if runtime.frameworks.needs_lockstep() else ""):
        counts = [adapter.join_late() for adapter in runtime.frameworks.adapters.values()]
        runtime.steps.join_late(next((count for count in counts if count is not None), None))
        refusal = runtime.connect()
    if refusal:
        _close()
        return {"refusal": refusal}
    return {"done": "attached", "run": runtime.resolver.identity.run}


def _detach() -> dict[str, str]:
    if (runtime := session.runtime) is None or runtime.steps.closed:
        return {"done": "not attached"}
    if runtime.frameworks.needs_lockstep() or _is_one_of_several_jax_hosts():
        return {"refusal": IN_LOCKSTEP}
    _close()
    return {"done": "detached", "run": runtime.resolver.identity.run}


def _close() -> None:
    """Hides any exception that the program is handling, which would be recorded as a crash."""
    try:
        raise SystemExit
    except SystemExit:
        session.close()


def _is_one_of_several_jax_hosts() -> bool:
    if "jax" not in sys.modules:
        return False
    from debug_agent.adapters.jax.compat import process

    return (process() or (0, 1))[1] > 1
