"""`adapters.note`: scalars and short text, stored with the step."""

import math
import numbers
from typing import Any

import numpy as np

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.protos.faults import GRAD_SCALE, LOSS
from debug_agent.protos.tables import MAX_NAME_CHARS

MAX_TEXT_CHARS = 4096


def check_note(key: str, value: object) -> None:
    """Raises the same error with or without an agent, so that starting one breaks nothing."""
    if len(key) > MAX_NAME_CHARS:
        raise ValueError(f"a note's key can have at most {MAX_NAME_CHARS} characters")
    if isinstance(value, str):
        if len(value) > MAX_TEXT_CHARS:
            raise ValueError(f"the note {key!r} is over {MAX_TEXT_CHARS} characters; shorten it")
    elif (shape := getattr(value, "shape", None)) is not None:
        if math.prod(shape) != 1:
            raise ValueError(
                f"the note {key!r} has shape {tuple(shape)}; note a scalar, or use inspect"
            )
    elif value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"the note {key!r} is a {type(value).__name__}; note a number or a string")


def store_note(runtime: Runtime, key: str, value: Any) -> None:
    stamp = runtime.recorder.stamp()
    if judged := key in (LOSS, GRAD_SCALE) and bool(runtime.judge.states):
        runtime.judge.expect(stamp)

    def store(scalar: Any) -> None:
        if isinstance(scalar, np.ndarray | np.generic):
            scalar = scalar.item()
        number = float(scalar) if isinstance(scalar, numbers.Real) else None
        text = str(scalar) if number is None and scalar is not None else None
        runtime.recorder.row("notes", key, number, text, stamp=stamp)
        if judged:
            runtime.judge.note(stamp, key, number)

    if hasattr(value, "shape") and (owner := runtime.frameworks.owner(value)):
        owner[1].fetch(value, store)
    else:
        store(value)
