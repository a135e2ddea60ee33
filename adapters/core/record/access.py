"""What a framework supplies so that requests can be carried out on its tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from debug_agent.adapters.core.model.requests import TensorRequest
from debug_agent.adapters.core.model.sites import Site
from debug_agent.adapters.core.model.slots import Layout, TensorKey
from debug_agent.adapters.core.record.step_readings import Stamp
from debug_agent.adapters.native._kernel import HostReader
from debug_agent.protos.summary import HealthyRange

T = TypeVar("T")

Later = Callable[[Callable[[T], None], Callable[[str], None]], None]
"""A result that is still on a device. It is given two functions, and must call one of them, on
any thread: the first with the result, or the second with why there is none."""

Copied = tuple[NDArray[Any], tuple[Any, ...]]
"""A tensor's values, and the extras for its callback."""


class Observation(NamedTuple):
    """One tensor at one site. It is stamped when it is seen; its results may come much later."""

    stamp: Stamp
    request: TensorRequest
    site: Site
    slot: int
    key: TensorKey
    call: int


class Cause(NamedTuple):
    """An input or a weight of a site, which a rule dumps beside the tensor that it fired on."""

    stamp: Stamp
    key: TensorKey
    call: int
    tensor: Any


class TensorAccess:
    """Implement the first three methods. The others are for tensors on devices, and for rules."""

    host_reader: HostReader | None = None
    """Lets native code measure dense host tensors without calling any of the methods."""

    def describe(self, tensor: Any) -> Layout:
        """The dtype's NumPy name, the shape, and the shard or None."""
        raise NotImplementedError

    def summarize(self, tensor: Any, checksum: bool) -> bytes | Later[bytes]:
        """A packed `Summary`. A `Later` may deliver empty bytes, and then nothing is recorded."""
        raise NotImplementedError

    def copy(self, tensor: Any) -> NDArray[Any]:
        """A C-contiguous copy that nothing else may write to."""
        raise NotImplementedError

    def summarize_with_histogram(self, tensor: Any, checksum: bool) -> bytes | Later[bytes]:
        """A packed histogram. Given a bare `Summary`, `status` reports a missing histogram."""
        return self.summarize(tensor, checksum)

    def why_no_copy(self, tensor: Any) -> str:
        """Empty if the tensor can be copied."""
        return ""

    def size(self, tensor: Any, extras: tuple[Any, ...] = ()) -> int:
        """The bytes that a copy takes."""
        return int(tensor.nbytes)

    def copy_with(self, tensor: Any, extras: tuple[Any, ...]) -> Copied | Later[Copied]:
        return self.copy(tensor), extras

    def hold(self, tensor: Any) -> Callable[[], NDArray[Any]]:
        """Keeps the current values, and returns a function that reads them if a rule dumps."""
        array = self.copy(tensor)
        return lambda: array

    def summarize_and_keep(
        self, seen: Observation, tensor: Any, healthy: Sequence[HealthyRange]
    ) -> Later[bytes] | None:
        """As `summarize`, but the device also copies a tensor that is outside a healthy range.

        It makes a histogram too, if the request asks for one. The copies are in `readings.held`
        when the summary arrives. Returns None if the device cannot do this.
        """
        return None

    def causes(self, seen: Observation) -> Iterable[Cause]:
        return ()
