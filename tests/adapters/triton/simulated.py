"""Plays a GPU on the CPU: its streams, its events and its graphs, with CUDA's rules as assertions.

Everything runs at once, so this shows whether the waits that CUDA needs are there, and no race.
"""

import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda import launches
from debug_agent.adapters.torch.measure import streams

CPU = torch.device("cpu")


class Event(NamedTuple):
    launches: frozenset
    """Those that are sure to have finished when it has passed."""
    clock: float

    def elapsed_time(self, later):
        return later.clock - self.clock


class Gpu:
    def __init__(self, monkeypatch):
        self.launches = []
        """Each is (function's name, stream)."""
        self.before = defaultdict(frozenset)
        """By stream, the launches that its next work comes after."""
        self.awaited = set()
        self.queries = Counter()
        """By the name of the thread that asked whether an event has passed."""
        self.clock = 0.0
        self.running = threading.Event()
        """While it is cleared, no event passes."""
        self.running.set()
        self.capture = None
        self._local = threading.local()
        for name in ("measure", "measure_captured", "measure_many"):
            monkeypatch.setattr(launches, name, partial(self._launch, getattr(launches, name)))
        monkeypatch.setattr(streams.AllStreams, "__missing__", _streams_of(self))
        monkeypatch.setattr(streams.AllStreams, "in_use", lambda own: own[CPU])
        monkeypatch.setattr(torch.cuda, "CUDAGraph", _graph_class(self))
        # A real capture also takes in the ops that dispatch modes do not see.
        hidden = compat.unobserved
        monkeypatch.setattr(
            compat, "unobserved", lambda: ((self.capture and torch.no_grad) or hidden)()
        )

    @property
    def stream(self):
        return getattr(self._local, "stream", "default")

    @contextmanager
    def on(self, stream):
        outer, self._local.stream = self.stream, stream
        try:
            yield
        finally:
            self._local.stream = outer

    @contextmanager
    def capturing(self):
        graph = torch.cuda.CUDAGraph()
        with self.on("capture"):
            graph.capture_begin()
            try:
                yield graph
            finally:
                graph.capture_end()

    def _launch(self, function, *arguments):
        if self.capture is not None:
            assert function.__name__ == "measure_captured"
            self.capture.work.append(partial(self._launch, function, *arguments))
            return
        self.before[self.stream] |= {len(self.launches)}
        self.launches.append((function.__name__, self.stream))
        function(*arguments)


def _streams_of(gpu):
    class Simulated(streams.Streams):
        own = "ours"

        def new_stream(self):
            return "idle"

        def current(self):
            return gpu.stream

        def is_capturing(self):
            return gpu.capture is not None

        def on(self, stream):
            return gpu.on(stream)

        def mark(self, stream, timed=False):
            assert gpu.capture is None, "this event would become part of the graph"
            return Event(gpu.before[stream], gpu.clock)

        def follow(self, stream, event):
            assert stream == "ours", "a stream of the program's is made to wait"
            gpu.before[stream] |= event.launches

        def has_passed(self, event):
            assert gpu.capture is None, "asking about an event breaks a capture"
            gpu.queries[threading.current_thread().name] += 1
            if passed := gpu.running.is_set():
                gpu.awaited |= event.launches
            return passed

    return lambda own, device: own.setdefault(device, Simulated(device, own.capture_lock))


class _Capture(TorchDispatchMode):
    """Takes down each op with its tensors, and undoes its writes at the end."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.work, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not hasattr(op, "overloadpacket") or op.namespace != "aten":
            return op(*args, **kwargs)  # Python, which a replay does not run
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.overwritten += [(t.data, t.clone()) for t in tree_leaves(value)]
        result = op(*args, **kwargs)
        if not op.is_view:
            frozen = [arg.data if isinstance(arg, torch.Tensor) else arg for arg in args]
            outputs = [t.data for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.work.append(partial(_repeat, op, frozen, kwargs, outputs))
        return result


def _repeat(op, args, kwargs, outputs):
    with torch.no_grad():
        results = [t for t in tree_leaves(op(*args, **kwargs)) if isinstance(t, torch.Tensor)]
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)


def _graph_class(gpu):
    class CUDAGraph:
        def capture_begin(self):
            gpu.capture = self.captured = _Capture()
            self.captured.__enter__()

        def capture_end(self):
            self.captured.__exit__(None, None, None)
            gpu.capture = None
            for tensor, before in reversed(self.captured.overwritten):
                tensor.copy_(before)

        def replay(self):
            for work in self.captured.work:
                work()

    return CUDAGraph


def graph_backend(gpu, graphs):
    """As `mode="reduce-overhead"`: a graph warms up, is captured, and is replayed ever after.

    `graphs` gets, for each forward and backward graph, the ops at which Inductor would cut it.
    """
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compile_graph(module, _examples):
        ops = [op for node in module.graph.nodes for op in (node.target, *node.args)]
        cuts = [op for op in ops if torch.Tag.cudagraph_unsafe in getattr(op, "tags", ())]
        graphs.append(cuts)
        state = {}

        def call(*inputs):
            if cuts or not state:
                state["warm"] = True
                return module(*inputs)
            if "graph" not in state:
                state["inputs"] = _copies(inputs)
                with gpu.capturing() as state["graph"]:
                    state["outputs"] = module(*state["inputs"])
            for static, value in zip(state["inputs"], inputs, strict=True):
                if static is not None:  # an effect's token
                    static.copy_(value)
            state["graph"].replay()
            return _copies(state["outputs"])

        return make_boxed_func(call)

    return aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)


def _copies(values):
    return [None if value is None else value.clone() for value in values]
