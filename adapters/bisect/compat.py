"""The private parts of torch.export that `bisect` needs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram


def placeholder_values(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Weights, constants and flattened inputs. Raises if the inputs do not fit the program."""
    return tuple(program._graph_module_flat_inputs(tuple(args), dict(kwargs)))
