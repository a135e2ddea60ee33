"""Looks for attention among the ops that `Ops` sees, and records its logits.

A dispatch mode sees the op however it was imported, and only once PyTorch has chosen its kernel.
A function mode would not do: `nn.MultiheadAttention` leaves its fast path under one.
"""

import re
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.derived.attention import fused, unfused
from debug_agent.adapters.torch.derived.attention.extremes import UnreadableError
from debug_agent.adapters.torch.native._visits import Visits

KIND = sdk.attention.KIND
NOT_FOUND = (
    "attention_logits: no attention was found in its modules. It must be "
    "scaled_dot_product_attention, or a batched product that goes into a softmax, uncompiled"
)
ON_XLA = "attention_logits is not measured on torch_xla"
UNKNOWN_OP = "attention_logits cannot see inside {}"

Asking = tuple[sdk.Site, sdk.TensorRequest]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.products = unfused.Products()


class Attention:
    def __init__(self, visits: Visits) -> None:
        self._visits = visits
        self._thread = _Thread()
        self._searched: set[sdk.TensorRequest] = set()
        """The requests whose modules have run in this step."""
        self._served: sdk.WeakKeys[sdk.ProbeState, None] = sdk.WeakKeys()
        self._requests: dict[sdk.Probes, sdk.TensorRequest] = {}

    def asked_of(self, site: sdk.Site, inputs: object) -> sdk.TensorRequest | None:
        """The request for `attention_logits`, if any, as a call of the site's module begins."""
        if site.request is None or (request := site.request.tensors.get(KIND)) is None:
            return None
        if any(tensor.device.type == "xla" for _, tensor in sdk.leaves(inputs, Tensor)):
            sdk.explain_skip(request.probes, ON_XLA)
            return None
        self._searched.add(request)
        return request

    def see(
        self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, around: Iterable[Asking]
    ) -> None:
        """An op has run. `around` are the running modules that ask, innermost first."""
        name, short, role = _describe(op)
        if not role or compat.in_backward():  # where a checkpoint only repeats the forward pass
            return
        if role == "followed":
            self._thread.products.follow(short, args, kwargs, result)
            return
        if not args or isinstance(args[0], compat.FakeTensor):
            return
        try:
            if role == "unknown":
                raise UnreadableError(UNKNOWN_OP.format(name))
            with compat.unobserved(), compat.without_autocast():
                if role == "fused":
                    found = fused.extremes_of(name, compat.named_arguments(op, args, kwargs))
                else:
                    found = self._thread.products.extremes_of(*args[:2])
        except UnreadableError as error:
            sdk.explain_skip((s for _, request in around for s in request.probes), str(error))
            return
        if found is not None:
            self._record(found, around)

    def forget_products(self) -> None:
        self._thread.products.clear()

    def end_step(self) -> None:
        while self._searched:
            for state in self._searched.pop().probes:
                if state not in self._served and not state.skip_reason:
                    sdk.explain_skip([state], NOT_FOUND)
        self._requests.clear()

    def _record(self, extremes: Tensor, around: Iterable[Asking]) -> None:
        """Each probe gets the logits once, at the innermost of its sites."""
        done: set[sdk.ProbeState] = set()
        for site, request in around:
            if not (left := tuple(state for state in request.probes if state not in done)):
                continue
            done.update(left)
            if left != request.probes and left not in self._requests:
                self._requests[left] = sdk.TensorRequest(left, KIND)
            slot = site.slots[KIND, "", "forward"]
            self._visits.record_next(self._requests.get(left, request), site, slot, extremes)
        for state in done:
            self._served[state] = None
            if state.skip_reason == NOT_FOUND:
                state.skip_reason = ""


@cache
def _describe(op: Any) -> tuple[str, str, str]:
    """The op's name, its name without `aten.` and a trailing `_`, and its role in attention."""
    is_operator = hasattr(op, "overloadpacket")  # and not a higher-order one, as flex_attention is
    name = compat.op_name(op) if is_operator else str(op.name())
    short = name.removeprefix("aten.").removesuffix("_")
    if short in unfused.FOLLOWED:
        return name, short, "followed"
    if short in unfused.SOFTMAXES:
        return name, short, "softmax"
    if fused.is_fused(name):
        return name, short, "fused"
    return name, short, "unknown" if re.search("attention|attn|encoder_layer", name) else ""
