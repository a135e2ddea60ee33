"""The API's functions as Dynamo traces them. Each passes its arguments to the `GraphTrace` method
of the same name at compile time, and leaves no Python for Dynamo to trace or guard."""

from typing import Any

from debug_agent.adapters.sdk import current_adapter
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
    adapter = current_adapter("torch")
    if adapter is not None and adapter.compiled.compiler is not None:
        with adapter.runtime.guard:
            translator = translator_of(context)
            if (trace := adapter.compiled.compiler.trace(translator.output)) is not None:
                getattr(trace, translator.f_code.co_name)(translator, **translator.symbolic_locals)
