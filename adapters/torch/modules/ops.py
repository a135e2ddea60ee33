"""Op sites, and the ops in which `attention` looks for logits. A dispatch mode is on only inside a
module or scope that has an op probe or `attention_logits` in this step."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.sdk import (
    Guard,
    Library,
    Site,
    Sites,
    TensorRequest,
    contextmanager,
    explain_skip,
    format_frames,
    leaves,
)
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.derived.attention.watcher import KIND, Attention
from debug_agent.adapters.torch.modules.ranges import Ranges
from debug_agent.adapters.torch.native._visits import Visit, Visits

LIBRARY = Library(torch)
INSTALLED = Library(torch, installed=True)
"""Also skips packages such as Accelerate, which call PyTorch on the user's behalf."""

NO_FORWARD_AD = "ops are not seen under forward-mode AD, whose formulas change if they are watched"
WITH_VECTORS = (
    "while ops are watched, PyTorch's svdvals, eigvals and eigvalsh also compute the vectors, "
    "which changes their last bits; match only modules that do not call them"
)
_DECOMPOSITIONS = frozenset({"aten._linalg_svd", "aten._linalg_eigh", "aten.linalg_eig"})


def user_frames(frame: FrameType | None = None, below: FrameType | None = None) -> list[str]:
    """The frames outside PyTorch, innermost first: from `frame` or from here, up to `below`."""
    stack = takewhile(lambda at: at[0] is not below, traceback.walk_stack(frame or sys._getframe()))
    return format_frames(at for at in stack if not LIBRARY.holds(at[0].f_code.co_filename))


class Enclosure:
    """One running module or scope, with the ops that it has run so far."""

    def __init__(self, site: Site, logits: TensorRequest | None) -> None:
        self.site = site
        self.may_span_steps = False
        self.logits = logits
        self.ordinals: Counter[str] = Counter()
        self.mode: _Mode | None = None


class Ops(threading.local):
    """Like dispatch modes themselves, its state is per thread."""

    def __init__(
        self, guard: Guard, sites: Sites, visits: Visits, ranges: Ranges, attention: Attention
    ) -> None:
        self._attention = attention
        self._guard = guard
        self._sites = sites
        self._visits = visits
        self._ranges = ranges
        self._stack: list[Enclosure] = []
        self._unhooked: list[tuple[Visit, str, Tensor]] = []

    def push(self, site: Site, inputs: object = None) -> Enclosure | None:
        """`inputs` are a module's; a scope has none."""
        logits = None if inputs is None else self._attention.asked_of(site, inputs)
        if not (self._stack or site.coverage.ops_requested or logits):
            return None
        enclosure = Enclosure(site, logits)
        if not self._stack:
            if compat.in_forward_ad():
                _explain(site, NO_FORWARD_AD)
                return None
            enclosure.mode = _Mode(self.dispatch)
        self._stack += [enclosure]  # not a call, after which a signal handler could raise
        if enclosure.mode is not None:
            compat.push_dispatch_mode(enclosure.mode)
        return enclosure

    @contextmanager
    def in_scope(self, site: Site) -> Iterator[None]:
        if (enclosure := self.push(site)) is None:
            yield
            return
        enclosure.may_span_steps = True
        try:
            yield
        finally:
            enclosure.may_span_steps = False
            self.pop(enclosure)

    def pop(self, enclosure: Enclosure | None = None) -> None:
        """Leaves `enclosure`, and any inside it that an interrupt left open; by default, all."""
        while self._stack and (enclosure is None or enclosure in self._stack):
            has_mode = (mode := self._stack[-1].mode) and mode in compat.dispatch_modes()
            del self._stack[-1]
            if has_mode:
                compat.pop_dispatch_mode()
                self._attention.forget_products()
        self._hook_gradients()

    def end_step(self) -> None:
        """No hook runs after a KeyboardInterrupt, and a signal may cut `pop` short."""
        is_left_open = self._stack and not self._stack[0].may_span_steps
        if is_left_open and self._stack[0].mode in compat.dispatch_modes()[-1:]:
            self.pop()

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        visit = opened = request = None
        with self._guard:
            self._hook_gradients()
            site = self._site(op)
            if site and (request := site.request) and (visit := self._visits.begin(site)):
                self._visits.inputs(visit, args, kwargs)
                if request.trace or request.name:
                    opened = self._ranges.open(site, request, visit.phase)
        try:
            result = op(*args, **kwargs)
        finally:
            if opened is not None:
                with self._guard:
                    opened.close()
        if asking := [(e.site, e.logits) for e in reversed(self._stack) if e.logits]:
            with self._guard:
                self._attention.see(op, args, kwargs, result, asking)
        if visit is not None:
            with self._guard:
                with compat.grad_mode(False):
                    self._visits.outputs(visit, result, ())
                if request and "grad" in request.tensors and torch.is_grad_enabled():
                    self._unhooked += [(visit, *leaf) for leaf in leaves(result, Tensor)]
        return result

    def _site(self, op: Any) -> Site | None:
        if not (self._stack and hasattr(op, "overloadpacket")):  # or a higher-order operator
            return None
        enclosure, name = self._stack[-1], compat.op_name(op)
        if name in _DECOMPOSITIONS:
            _explain(self._stack[0].site, WITH_VECTORS)
        if not enclosure.site.coverage.ops_requested:
            return None
        if name.startswith(("profiler.", "prim.", "debug_agent.")) or name == "aten.detach":
            return None  # bookkeeping, which comes and goes with the grad mode and the profiler
        ordinal = enclosure.ordinals[name]
        enclosure.ordinals[name] += 1
        source = LIBRARY.user_line()
        return self._sites.declare_op(enclosure.site, "torch", name, ordinal, source)

    def _hook_gradients(self) -> None:
        """Deferred: modes run below autograd, so a result has no `grad_fn` until its op returns."""
        unhooked, self._unhooked = self._unhooked, []
        if unhooked:
            with compat.grad_mode(True):
                for pending in unhooked:
                    self._visits.gradient(*pending)


def _explain(site: Site, reason: str) -> None:
    watching = (s for s in site.probes if s.probe.selector.chooses_ops or KIND in s.probe.tensors)
    explain_skip(watching, reason)


class _Mode(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would fall back to eager while the mode is on."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self._dispatch(func, args, kwargs or {})
