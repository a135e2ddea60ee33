"""How far two tensors may be apart, by dtype. `diff` and `bisect` share this."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Tolerance(NamedTuple):
    """The allowed error is `atol + rtol * size`; size is the tensor's norm, of the error's kind."""

    rtol: float
    atol: float


EXACT = Tolerance(0.0, 0.0)
_DEFAULTS = {
    "float64": Tolerance(1e-10, 1e-15),
    "complex128": Tolerance(1e-10, 1e-15),
    "float32": Tolerance(1e-5, 1e-8),
    "complex64": Tolerance(1e-5, 1e-8),
    "float16": Tolerance(5e-3, 1e-6),
    "bfloat16": Tolerance(4e-2, 1e-6),
}
_NARROW_FLOATS = Tolerance(0.25, 1e-3)


@dataclass(frozen=True)
class Tolerances:
    """Overrides of the default tolerances of all floating dtypes. Integers must be equal."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value}")

    def between(self, dtype_a: str, dtype_b: str) -> Tolerance:
        """The coarser dtype decides."""
        default = max(_default(dtype_a), _default(dtype_b))
        if default == EXACT:
            return EXACT
        return Tolerance(
            default.rtol if self.rtol is None else self.rtol,
            default.atol if self.atol is None else self.atol,
        )


def _default(dtype: str) -> Tolerance:
    return _DEFAULTS.get(dtype, _NARROW_FLOATS if dtype.startswith(("float", "complex")) else EXACT)
