"""Remembers the latest outermost calls by reference, for the rules that dump or replay them."""

import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measurer import Measurer, Piece
from debug_agent.adapters.torch.native._visits import Visits

MAX_CALLS = 8
TOO_LATE = (
    "the fault was known too late, as it always is on an accelerator; "
    'add "dump" to keep the inputs and weights of the site'
)


@dataclass(eq=False)
class Call:
    """All that it takes to make a module's call again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    versions: list[int] = field(init=False)
    rng: tuple[Tensor, Any] = field(
        default_factory=lambda: (torch.get_rng_state(), random.getstate())
    )
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = field(
        default_factory=lambda: (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
    )
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """The gradients of its outputs, by path, once the backward pass has reached them."""

    def __post_init__(self) -> None:
        self.args, self.kwargs = compat.map_tensors(_without_graph, (self.args, self.kwargs))
        self.versions = [compat.version_of(tensor) for _, tensor in self.inputs]

    @property
    def inputs(self) -> list[tuple[str, Tensor]]:
        return sdk.leaves(dict(enumerate(self.args)) | self.kwargs, Tensor)

    @property
    def is_intact(self) -> bool:
        return self.versions == [compat.version_of(tensor) for _, tensor in self.inputs]


class ModelCalls:
    def __init__(
        self,
        sites: sdk.Sites,
        recorder: sdk.Recorder,
        requests: sdk.TensorRecorder,
        measurer: Measurer,
        visits: Visits,
    ) -> None:
        self.recent: deque[Call] = deque(maxlen=MAX_CALLS)
        """The calls since the last backward pass."""
        self.refusal = ""
        """Why a call is missing from `recent`."""
        self._sites = sites
        self._recorder = recorder
        self._requests = requests
        self._measurer = measurer
        self._visits = visits
        self._running: Call | None = None
        self._bytes = 0

    @property
    def replay_bytes(self) -> int:
        """The `hold_bytes` of the rules that may replay in this step; 0 if there is none."""
        return self._room(lambda rule: "replay" in rule.then)

    def entered(self, site: sdk.Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        for_replay = self.replay_bytes
        for_dump = self._room(lambda rule: bool(rule.note) and "dump" in rule.then)
        if not (for_replay or for_dump):
            return
        kwargs = compat.kwargs_of_running_call()
        inputs = sdk.leaves(dict(enumerate(args)) | kwargs, Tensor)
        if not all(type(x) is Tensor and tensors.can_copy(x) for _, x in inputs):
            self.refusal = "the model's inputs are not plain, dense tensors"
            return
        if for_dump and torch.is_grad_enabled():
            self._keep_batch(site, inputs, for_dump)
        # Later calls must not push out the one in which a rule has found something.
        is_suspect = self._recorder.readings.alarmed and self._requests.measure_inputs
        if not for_replay or (is_suspect and len(self.recent) == MAX_CALLS):
            return
        if not self._reads_at_once(module, inputs):
            self.refusal = TOO_LATE
            return
        self._bytes = sum(x.nbytes for call in self.recent for _, x in call.inputs)
        if self._take(sum(x.nbytes for _, x in inputs)):
            self._running = Call(module, args, kwargs)
            self.recent.append(self._running)

    def left(self, output: object) -> None:
        call, self._running = self._running, None
        for path, tensor in sdk.leaves(output, Tensor) if call and call.has_grad else ():
            if tensor.grad_fn is not None and type(tensor) is Tensor:
                self._visits.on_gradient(tensor, partial(self._keep_gradient, id(call), path))

    def forget(self) -> None:
        self.refusal = TOO_LATE if self.recent else self.refusal
        self.recent.clear()
        self._running = None

    def _keep_gradient(self, call_id: int, path: str, gradient: Tensor) -> None:
        """The hook lives as long as the graph, so it must not hold the call."""
        for call in self.recent:
            if id(call) == call_id and self._take(gradient.nbytes):
                call.gradients[path] = gradient

    def _take(self, size: int) -> bool:
        if fits := self._bytes + size <= self.replay_bytes:
            self._bytes += size
        else:
            self.refusal = "the model's inputs and their gradients pass hold_bytes; raise it"
        return fits

    def _room(self, wants: Callable[[Any], bool]) -> int:
        step = self._recorder.readings.ref.step
        rules = (state.rule for state in self._sites.due if state.may_fire(step))
        return max((rule.hold_bytes for rule in rules if rule and wants(rule)), default=0)

    def _reads_at_once(self, module: nn.Module, inputs: list[tuple[str, Tensor]]) -> bool:
        """True on the CPU. On a device, a bad reading is known only after the update: too late."""
        some = [*(x for _, x in inputs), *itertools.islice(module.parameters(), 1)]
        return self._measurer.reads_host and all(x.is_cpu for x in some)

    def _keep_batch(self, site: sdk.Site, inputs: list[tuple[str, Tensor]], room: int) -> None:
        stamp = self._recorder.stamp()
        batch = stamp.readings.batch
        for path, tensor in inputs:
            is_data = tensor.grad_fn is None and tensor.device.type != "xla"
            used = stamp.readings.batch_bytes + tensor.nbytes
            if is_data and used <= room and len(batch) < MAX_CALLS**2:
                layout = self._measurer.describe(Piece(tensor))
                key = sdk.TensorKey(site.name, "input", path, "forward", *layout)
                read = partial(self._read, _without_graph(tensor), compat.version_of(tensor))
                call = sum(other[:3] == key[:3] for other, _, _ in batch)
                batch.append((key, call, sdk.Held(stamp.columns, read)))
                stamp.readings.batch_bytes = used

    def _read(self, tensor: Tensor, version: int) -> NDArray[Any]:
        """Runs on the reader's thread, once a rule has fired."""
        array = self._measurer.hold(Piece(tensor))()
        if compat.version_of(tensor) != version:
            raise ValueError("the program has written the next batch into the same tensor")
        return array


def _without_graph(tensor: Tensor) -> Tensor:
    """An alias, which shares the version counter."""
    with compat.unobserved():
        return tensor.detach().requires_grad_() if tensor.requires_grad else tensor
