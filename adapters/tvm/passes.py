"""`instrument_module`: the Relax pass that makes sites of a module's bindings."""

import sys
from functools import partial
from typing import Any

import tvm
from tvm import IRModule

from debug_agent.adapters.sdk import Adapter, current_adapter, switches
from debug_agent.adapters.tvm.bindings import choose_taps
from debug_agent.adapters.tvm.compat import IncompatibleVersion
from debug_agent.adapters.tvm.machines import current_guard
from debug_agent.adapters.tvm.specs import SiteSpec
from debug_agent.adapters.tvm.variants import gate_module, own_functions


def instrument_module(mod: Any, *, ops: bool = True) -> IRModule:
    """Returns a copy of an IRModule whose bindings are sites, switched by the config as it runs.

    In a module from `from_exported_program`, the sites are the PyTorch model's modules and ops.

    Args:
        mod: An IRModule, before it is lowered; or an ExportedProgram, which is imported first.
        ops: Whether every op gets a tap. If not, only modules do, and the ops that a probe matches
            now, so that the rest are fused even in a step that is being recorded.
    """
    exporting = sys.modules.get("torch.export")
    if exporting is not None and isinstance(mod, exporting.ExportedProgram):
        from tvm.relax.frontend.torch import from_exported_program

        mod = from_exported_program(mod)
    if not isinstance(mod, IRModule):
        raise TypeError(
            "instrument_module takes an IRModule or an ExportedProgram, not a "
            f"{type(mod).__name__}; for a model that is already built, use instrument_vm"
        )
    try:
        if not own_functions(mod):
            raise ValueError(
                "the IRModule has no Relax function, and so no binding to make a site of"
            )
        if switches.is_on(switches.DISABLE):
            return mod
        adapter = current_adapter("tvm")
        if adapter is not None:
            adapter.list_functions(mod)
        wanted = partial(_is_wanted, adapter, ops)
        return gate_module(mod, partial(choose_taps, wanted=wanted))
    except IncompatibleVersion as error:
        current_guard().report(f"instrument_module has added no sites: {error}")
        return mod


def InstrumentModule(*, ops: bool = True) -> tvm.transform.Pass:
    """`instrument_module` as a step of a `tvm.transform.Sequential`."""
    return tvm.transform.module_pass(
        lambda mod, _context: instrument_module(mod, ops=ops), opt_level=0, name="InstrumentModule"
    )


def _is_wanted(adapter: Adapter | None, ops: bool, site_spec: SiteSpec, is_op: bool) -> bool:
    armed = ops or not is_op
    if adapter is None:
        return armed
    # Taps that are off cost the same on every device, so the CPU's default holds for all.
    armed = armed and adapter.runtime.steps.plan.arms(site_spec.name, on_cpu=True)
    # The program itself asks for these taps, so a section with a budget counts too.
    return armed or bool(site_spec.declare(adapter.runtime.sites).coverage.probes)
