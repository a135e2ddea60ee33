"""Dynamo's private APIs, kept apart from torch/compat.py because importing them is slow.
tests/adapters/torch/test_compat.py pins each."""

import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib import import_module
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo import (
    compiled_autograd,
    convert_frame,
    eval_frame,
    guards,
    symbolic_convert,
    utils,
)
from torch._dynamo.code_context import code_context
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import BackendCompilerFailed, ShortenTraceback
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._guards import ChainedSource, TracingContext
from torch._higher_order_ops import effects
from torch._subclasses.fake_tensor import is_fake

from debug_agent.adapters.sdk import Guard

__all__ = ["comptime", "is_fake"]

Translator = Any
"""Dynamo's interpreter for one traced frame; `parent` is that of the calling frame."""
Output = Any
"""The graph that a translator is building."""

COMPILE_FRAME = (convert_frame, "_compile")
CALL_MODULE = (UnspecializedNNModuleVariable, "call_function")
HAS_HOOKS = (utils, "nnmodule_has_hooks")
END_GRAPH = (OutputGraph, "compile_subgraph")
CALL_BACKEND = (OutputGraph, "call_user_compiler")
LOG_GRAPH_BREAK = (
    symbolic_convert
    if hasattr(symbolic_convert, "log_graph_break")
    else symbolic_convert.InstructionTranslatorBase,
    "log_graph_break",
)
BACKEND_FAILURES = (BackendCompilerFailed, ShortenTraceback)

with_effects = effects.with_effects
new_token = effects.new_token_tensor

_SEEN = "debug_agent"
_GLOBAL_HOOKS = "._global_forward_pre_hooks"
_GUARD_HELPERS = dict(guards._get_closure_vars())


def check() -> None:
    """Tries the APIs that a graph calls outside our guard, so that a change raises at set-up."""
    is_fake(None)


def keep_in_order(op: Any) -> None:
    """Keeps an op that returns nothing in the graph, in the order of the program."""
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def translator_of(context: Any) -> Translator:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def traced_lines(translator: Translator) -> Iterator[tuple[str, int]]:
    """The file and line of each frame that is being traced, innermost first."""
    while translator is not None:
        yield translator.f_code.co_filename, translator.lineno
        translator = translator.parent


def code_of(output: Output) -> CodeType:
    code: CodeType = output.root_tx.f_code
    return code


def leaves_the_process(output: Output) -> bool:
    """Whether the graph is for export, or for a package that another process loads."""
    captured = getattr(output.compiler_fn, "__name__", "") == "fullgraph_compiler"
    return bool(output.export or output.package or captured or torch.compiler.is_exporting())


def enclosing_operators(output: Output) -> list[str]:
    """The higher-order operators whose body is being traced, other than checkpoints."""
    names, tracer = [], output.current_tracer
    while tracer.parent is not None:
        target = tracer.source_target
        names.append(str(getattr(target, "__name__", target)))
        tracer = tracer.parent
    return [name for name in names if name != "tag_activation_checkpoint"]


def is_transforming() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def has_compiled_autograd() -> bool:
    return bool(
        torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    )


def add_call(output: Output, function: Callable[..., None], *arguments: object) -> fx.Node:
    node: fx.Node = output.create_proxy("call_function", function, arguments, {}).node
    node.meta["example_value"] = None
    return node


def expression(source: Any) -> str:
    """Python for a value of the compiled frame, in terms of its locals `L` and globals `G`."""
    return str(source.name() if callable(source.name) else source.name)


def holder_of(source: Any) -> Any:
    """The source of the outermost module on the way to a submodule."""
    holder = source
    while isinstance(source, ChainedSource):
        if isinstance(source, AttrSource) and source.member == "_modules":
            holder = source.base
        source = source.base
    return holder


def frame_scope(local: Any, global_: Any) -> dict[str, Any]:
    return {**_GUARD_HELPERS, "L": local, "G": global_}


def traced_scope(output: Output) -> dict[str, Any]:
    return frame_scope(output.local_scope, output.global_scope)


def evaluate(text: str, scope: dict[str, Any]) -> Any:
    """Evaluates the result of `expression` in a frame, as Dynamo does for its guards."""
    return eval(_compiled(text), scope)


@lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<dynamo source>", "eval")


def ignores_new_hooks() -> bool:
    """Whether a graph traced without a module's hooks stays valid when it gets some."""
    return bool(torch._dynamo.config.skip_nnmodule_hook_guards)


def relax_global_hook_guard(output: Output, holds: Callable[[], bool], boundary: Guard) -> None:
    """Replaces the guards that say there is no global pre-hook with `holds()`."""
    found = [guard for guard in output.guards if _GLOBAL_HOOKS in guard.name]
    if exact := [guard for guard in found if guard.name.endswith(_GLOBAL_HOOKS)]:
        make = partial(_guard_by, holds, boundary)
        output.guards.add(exact[0].originating_source.base.make_guard(make))
    for guard in found:
        output.guards.inner.discard(guard)


def _guard_by(holds: Callable[[], bool], boundary: Guard, builder: Any, guard: Any) -> None:
    """Guards the Python module that owns the dict, since a dict cannot take a lambda guard."""
    with boundary:  # Dynamo calls this later, from outside any code of ours
        stack = [guard.user_stack] if hasattr(guards, "format_user_stack_trace") else []
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda _owner: holds(), [f"not {guard.name}{_GLOBAL_HOOKS}"], *stack
        )


def failed_guards(code: CodeType) -> list[str]:
    """Dynamo's log of guard failures: an entry per cached graph, for each call that missed."""
    return [str(reason) for reason in utils.guard_failures.get(code, ())]


def graph_break_of(*args: Any, **kwargs: Any) -> tuple[str, traceback.StackSummary]:
    """The reason and the traced frames, from the arguments of `LOG_GRAPH_BREAK`."""
    reason = kwargs.get("reason") or next((a for a in args if isinstance(a, str)), "")
    stack = kwargs.get("user_stack") or getattr(kwargs.get("exc"), "real_stack", None)
    return str(reason), stack or TracingContext.extract_stack()


def graph_given(*args: Any, **kwargs: Any) -> fx.GraphModule:
    """From the arguments of `CALL_BACKEND`."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, fx.GraphModule):
            return argument
    raise TypeError("the backend was given no graph")


def remember(result: Any) -> bool:
    """Marks a frame as compiled while attached. False if Dynamo left it to run eagerly."""
    if result.guarded_code is not None:
        code_context.get_context(result.guarded_code.code)[_SEEN] = True
    return result.guarded_code is not None


def compiled_unseen() -> list[CodeType]:
    """The functions that have a graph from a time when we were not attached."""
    codes = [code for known in convert_frame.input_codes.seen if (code := known()) is not None]
    return [
        code
        for code in codes
        if any(
            _SEEN not in code_context.get_context(entry.code)
            for entry in eval_frame._debug_get_cache_entry_list(code)
            if entry.code is not None  # None once the guarded objects were garbage collected
        )
    ]


def never_compile(code: CodeType) -> None:
    """Dynamo skips `code` and its callees, but can still inline it into a traced caller."""
    native = torch._C._dynamo.eval_frame
    skip = native._FrameAction.SKIP
    native.set_code_exec_strategy(code, native._FrameExecStrategy(skip, skip))


def may_recompile() -> bool:
    """False under a stance in which a missing graph is an error, or is not compiled again."""
    return eval_frame._stance.stance not in ("fail_on_recompile", "eager_on_recompile")


def forget_graphs(code: CodeType) -> None:
    """The next call compiles afresh, which does not count towards Dynamo's limit."""
    with convert_frame.compile_lock:
        eval_frame.reset_code(code)  # type: ignore[attr-defined]


def compile_for_xla() -> tuple[object, str]:
    """The function to which openxla gives each forward and backward graph."""
    return import_module("torch._dynamo.backends.torchxla"), "xla_backend_helper"


def boxed(function: Callable[..., Any]) -> Any:
    return import_module("functorch.compile").make_boxed_func(function)
