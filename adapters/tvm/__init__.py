"""The TVM adapter: gated taps in Relax functions, and the kernel calls of a VM. Importing it lets
instrumented executables load, and notes where the values of `from_exported_program` come from."""

# Import tvm first: that may load our adapter, which must not find these modules half imported.
import tvm  # noqa: F401

# isort: split
from debug_agent.adapters.sdk import switches
from debug_agent.adapters.tvm.gates import register_functions
from debug_agent.adapters.tvm.machines import instrument_vm
from debug_agent.adapters.tvm.origins import origins as _origins
from debug_agent.adapters.tvm.passes import InstrumentModule, instrument_module

__all__ = ["InstrumentModule", "instrument_module", "instrument_vm"]

register_functions()
if not switches.is_on(switches.DISABLE):
    _origins.start()
