"""Finds the adapter for code that outlives one: executables, and the VMs that run them."""

from typing import TYPE_CHECKING, cast

from debug_agent.adapters.core.session import session
from debug_agent.adapters.tvm.specs import FRAMEWORK

if TYPE_CHECKING:
    from debug_agent.adapters.tvm.adapter import TvmAdapter


def current_adapter() -> "TvmAdapter | None":
    runtime = session.runtime
    if runtime is None or runtime.closed:
        return None
    return cast("TvmAdapter | None", runtime.frameworks.adapters.get(FRAMEWORK))
