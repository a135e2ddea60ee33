from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from debug_agent.adapters.sdk import HostReader, Recorder, Site, TensorRequest
from debug_agent.adapters.torch.measure.shards import Parts

Input = tuple[str, Tensor, int, int, int]
"""An input of a call: its path, the tensor, the tensor's version then, and a seq and a time."""

class Visit:
    """One call of a site."""

    call: int
    phase: str

class Visits:
    def __init__(
        self, fallbacks: object, torch: object, reader: HostReader | None, recorder: Recorder, /
    ) -> None:
        """`torch` is `compat.FOR_NATIVE_CODE`. With no `reader`, `fallbacks` gets every tensor."""

    def begin(self, site: Site, /) -> Visit | None:
        """Numbers a call. None if nothing is asked of the site."""

    def inputs(self, visit: Visit, args: Sequence[Any], kwargs: Mapping[str, Any], /) -> None: ...
    def outputs(self, visit: Visit, value: object, extras: tuple[Any, ...], /) -> None:
        """Both measure the tensors that are asked for, and hook their gradients."""

    def gradient(self, visit: Visit, path: str, output: Tensor, /) -> None:
        """For an output that had no autograd node yet when it was given to `outputs`."""

    def on_gradient(self, tensor: Tensor, function: Callable[[Tensor], None], /) -> None:
        """`function` must hold no tensor of the graph, or the graph would keep itself alive."""

    def record(
        self, request: TensorRequest, site: Site, slot: int, call: int, tensor: Tensor, /
    ) -> None: ...
    def record_next(
        self, request: TensorRequest, site: Site, slot: int, tensor: Tensor | Parts, /
    ) -> None:
        """For a tensor that belongs to no visit, such as a weight: its slot counts the calls."""

    def record_gradient_of(
        self, request: TensorRequest, site: Site, slot: int, weight: Tensor, /
    ) -> None:
        """`record_next` of `weight.grad`, inside the guard."""

    def inputs_of(self, site: Site, call: int, /) -> list[Input]:
        """The inputs that are kept for a rule's dump, by reference."""

    def end_step(self) -> None: ...
    def close(self) -> None: ...

class GradientHook:
    fired: bool
    def __call__(self, gradient: Tensor | None, /) -> None: ...

class ModuleVisits:
    """Pairs a module's two hooks, and reuses a reading inside a chain; see `chains`."""

    chain_check: Callable[[], bool] | None
    """Set if the module is a chain: whether it still is."""
    outer_chain: ModuleVisits | None
    def __init__(
        self, visits: Visits, site: Site, module: Callable[[], nn.Module | None], /
    ) -> None: ...
    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> str | None:
        """The visit's phase, or None if nothing is asked of the site."""

    def after(self, output: object, /) -> None: ...
    def forget_calls(self) -> None: ...
