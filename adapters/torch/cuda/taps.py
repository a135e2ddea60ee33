"""The taps of one CUDA graph: gated launches of the kernel that were captured with it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda import memory, sources
from debug_agent.adapters.torch.cuda.promise import Promise
from debug_agent.adapters.torch.cuda.request import Request, histogram_numbers
from debug_agent.adapters.torch.measure import tensors
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, Summary, unmeasured

if TYPE_CHECKING:
    from debug_agent.adapters.torch.cuda.ring import Ring

MAX_TAPS, MAX_STREAMS = 8191, 4
GATES_AT = 2

ONLY_STATISTICS = "inside a CUDA graph only statistics are recorded"
NO_ORDER = "a checksum of a strided tensor in a CUDA graph must be asked for before the capture"


class Tap(NamedTuple):
    """Stands for a tensor in each replay."""

    taps: "Taps"
    layout: sdk.Layout
    numel: int
    number: int | None = None
    source: sources.Source | None = None
    in_order: bool = True
    skip_reason: str = ""
    """Without a number, why the tensor is not measured. Empty if it has no values to measure."""


class Taps:
    """Make it just before the capture begins: during one, nothing of ours may be allocated."""

    def __init__(self, ring: "Ring", histograms: bool = False) -> None:
        """Without `histograms`, the taps are compiled without the histogram code."""
        self.ring, self.count = ring, 0
        self.histograms = ring.make_histograms() if histograms else None
        size = GATES_AT + MAX_TAPS + MAX_STREAMS * memory.SCRATCH_WORDS
        self._memory = ring.streams.set_up(
            lambda: torch.zeros(size, dtype=torch.int64, device=ring.streams.device)
        )
        """The replay's first row and histogram, the gates, and a scratch for each stream."""
        self._scratch: dict[Any, Tensor] = {}
        self._gates: dict[int, int] = {}
        self._wanted: list[tuple[int, Request]] = []
        self._shared_with: set[Any] = set()

    def add(self, tensor: Tensor, shard: sdk.Shard | None, in_order: bool) -> Tap:
        """Captures a launch on the current stream."""
        from debug_agent.adapters.torch.cuda import launches

        layout = tensors.DTYPE_NAMES[tensor.dtype], tensors.shape_of(tensor), shard
        tap, streams = Tap(self, layout, tensor.numel()), self.ring.streams
        if not (tensor.dtype in tensors.KERNEL_CODES and tensors.can_copy(tensor) and tap.numel):
            return tap
        if tensor.device != streams.device or not streams.is_capturing():
            return tap._replace(skip_reason="the tensor is not computed by the CUDA graph")
        if not sources.is_readable(tensor):
            return tap._replace(skip_reason=f"{layout[0]} is not measured inside a CUDA graph")
        if (scratch := self._scratch_of(streams.current())) is None or self.count == MAX_TAPS:
            limits = f"a CUDA graph has at most {MAX_TAPS} taps, on {MAX_STREAMS} streams"
            return tap._replace(skip_reason=limits)
        source, first_row = sources.Source.of(tensor, in_order), self._memory.data_ptr()
        gate = first_row + 8 * (GATES_AT + self.count)
        at = self.ring.addresses(scratch)
        if self.histograms is not None:
            at = at._replace(histograms=(self.histograms.rows.data_ptr(), 0))
        launches.measure_captured(source, at, first_row, gate)
        self.count += 1
        in_order = in_order or tensor.is_contiguous()
        return tap._replace(number=self.count - 1, source=source, in_order=in_order)

    def open(self, number: int, source: sources.Source, checksum: bool, histogram: bool) -> Promise:
        """Has the coming replay measure at this tap."""
        histogram = histogram and self.histograms is not None
        request = Request(source, checksum, None, Promise(), histogram)
        self._wanted.append((number, request))
        return request.promise

    @sdk.contextmanager
    def replaying(self) -> Iterator[None]:
        """Around the launch of the graph. It opens the wanted gates, and shuts all others."""
        wanted, self._wanted = self._wanted, []
        if not (wanted or self._gates):
            yield
            return
        try:
            with self.ring.rows([request for _, request in wanted]) as (position, at):
                self._write(position, wanted if at else [], at.histograms if at else None)
                yield
        except BaseException:
            for _, request in wanted:
                request.promise.settle("the CUDA graph was not replayed")
            raise

    def _write(
        self, position: int, wanted: list[tuple[int, Request]], histograms: tuple[int, int] | None
    ) -> None:
        streams = self.ring.streams
        gates = {
            number: row << memory.GATE_BITS | memory.GATE_OPEN | memory.GATE_CHECKSUM * r.checksum
            for row, (number, r) in enumerate(wanted)
        }
        if histograms is not None:
            for tap, own in zip(gates, histogram_numbers([r for _, r in wanted]), strict=True):
                gates[tap] |= own << memory.GATE_HISTOGRAM_AT
        with compat.unobserved():
            if (stream := streams.current()) not in self._shared_with:
                self._shared_with.add(stream)
                streams.share(self._memory, stream)
            if gates != self._gates:
                words = torch.tensor([gates.get(n, 0) for n in range(self.count)], device="cpu")
                streams.upload(words, self._memory[GATES_AT : GATES_AT + self.count])
                self._gates = gates
            if gates:
                self._memory[:1].fill_(position)
            if histograms is not None:
                self._memory[1:2].fill_(histograms[1])

    def _scratch_of(self, stream: Any) -> Tensor | None:
        if stream not in self._scratch and len(self._scratch) < MAX_STREAMS:
            with compat.unobserved():
                start = GATES_AT + MAX_TAPS + len(self._scratch) * memory.SCRATCH_WORDS
                self._scratch[stream] = self._memory[start:]
        return self._scratch.get(stream)


class TapAccess(sdk.TensorAccess):
    """Carries out requests on the tensors of a replay that is about to be launched."""

    def describe(self, tap: Tap) -> sdk.Layout:
        return tap.layout

    def summarize(
        self, tap: Tap, checksum: bool, histogram: bool = False
    ) -> bytes | sdk.Later[bytes]:
        def skipped(_deliver: Callable[[bytes], None], lost: Callable[[str], None]) -> None:
            lost(tap.skip_reason)

        if tap.number is not None and tap.source is not None:
            return tap.taps.open(tap.number, tap.source, checksum and tap.in_order, histogram)
        if tap.skip_reason:
            return skipped
        if not tap.numel:
            return Summary(0, flags=MEASURED | HAS_CHECKSUM * checksum).pack()
        return unmeasured(tap.numel)

    def summarize_with_histogram(self, tap: Tap, checksum: bool) -> bytes | sdk.Later[bytes]:
        return self.summarize(tap, checksum, histogram=True)

    def why_no_copy(self, tap: Tap) -> str:
        return ONLY_STATISTICS


class TapTensor(Tensor):
    """Carries a `Tap` through code that expects a tensor. It has no values."""

    tap: Tap

    @classmethod
    def of(cls, tap: Tap) -> "TapTensor":
        with compat.unobserved():
            tensor = torch.empty(0, device="meta").as_subclass(cls)
        tensor.tap = tap
        return tensor
