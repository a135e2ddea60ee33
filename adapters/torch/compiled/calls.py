"""What the API does when Dynamo traces it. Each function hands its own frame to the tracer, and
leaves no Python that Dynamo would have to follow or guard."""

from typing import Any

from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch.compiled.compat import comptime, translator_of


def inspect(value: Any, name: str, extras: tuple[Any, ...]) -> None:
    comptime(_hand_over)


def enter_scope(name: str) -> None:
    comptime(_hand_over)


def exit_scope() -> None:
    comptime(_hand_over)


def note(values: dict[str, Any]) -> None:
    comptime(_hand_over)


def step(number: Any) -> None:
    comptime(_hand_over)


def _hand_over(context: Any) -> None:
    runtime = session.runtime
    adapter: Any = runtime and runtime.frameworks.adapters.get("torch")
    if runtime is not None and adapter is not None and adapter.compiled.compiler is not None:
        with runtime.guard:
            translator = translator_of(context)
            if (trace := adapter.compiled.compiler.trace(translator.output)) is not None:
                getattr(trace, translator.f_code.co_name)(translator, **translator.symbolic_locals)
