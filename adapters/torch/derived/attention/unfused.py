"""Attention that is written out: a batched product, scaled and masked, that reaches a softmax.

We follow each batched product through those ops, and note the masks and biases on the way. At the
softmax its input is still there to read, so nothing is multiplied again, and no matrix is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.derived.attention.extremes import (
    UnreadableError,
    query_extremes,
    widened,
)
from debug_agent.adapters.torch.measure import tensors

MAX_TERMS = 4
"""A tensor with more terms is taken for a residual stream, whose terms we must not keep alive."""
REARRANGED = "attention logits that are rearranged between their mask and the softmax are not read"

SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
# In inference mode, ops such as `matmul` and `to` are seen before they are taken apart.
_PRODUCTS = frozenset({"bmm", "baddbmm", "matmul", "einsum"})
_COPIES = frozenset({"clone", "contiguous", "reshape", "_to_copy", "to", "type_as"})
_CAPS = frozenset({"tanh", "clamp", "clamp_min", "maximum"})
_ARITHMETIC = frozenset({"mul", "div", "add", "sub", "masked_fill", "where"})
FOLLOWED = _PRODUCTS | _COPIES | _CAPS | _ARITHMETIC


class _Term(NamedTuple):
    """A bias or a boolean mask that has been applied to the product."""

    values: Tensor
    """Expanded to the product's shape at that time."""
    factor: Any = None
    """For a bias: how much of it the product holds now."""
    hides: bool = True
    """For a mask: the value that hides a position."""

    def scaled(self, scale: Any) -> "_Term":
        return self if self.factor is None else self._replace(factor=self.factor * scale)


class Products:
    def __init__(self) -> None:
        self._terms: sdk.WeakKeys[UntypedStorage, tuple[_Term, ...]] = sdk.WeakKeys()
        """By storage, so that views need not be followed."""

    def follow(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """`op` is one of `FOLLOWED`, and has run."""
        if not (self._terms or op in _PRODUCTS) or not _is_plain(result):
            return
        if op in _PRODUCTS:
            terms = _of_product(op, args, kwargs, result)
        else:
            terms = self._after(op, args, kwargs, result)
        if terms is None or len(terms) > MAX_TERMS:
            self._terms.pop(result.untyped_storage(), None)
        else:
            self._terms[result.untyped_storage()] = terms

    def extremes_of(self, logits: Tensor, axis: int) -> Tensor | None:
        """For the input of a softmax. None unless it is a batched product; a router's is not."""
        if (terms := self._of(logits)) is None or logits.dim() < 2:
            return None
        logits = logits.movedim(axis, -1)
        terms = tuple(t._replace(values=t.values.movedim(_back(axis, logits), -1)) for t in terms)
        if any(_matrices(term.values) != _matrices(logits) for term in terms):
            raise UnreadableError(REARRANGED)

        def block(rows: slice) -> tuple[Tensor, list[Tensor]]:
            given = logits[..., rows, :]
            own = widened(given, copy=True)
            hidden = given <= torch.finfo(given.dtype).min  # as `logits[mask] = -inf` leaves them
            for values, factor, hides in terms:
                part = values[..., rows, :].reshape(own.shape)
                if factor is None:
                    hidden |= part.bool() == hides
                    continue
                own -= (bias := widened(part) * factor)
                if values.stride(-1):  # one value for all keys, such as their max, hides none
                    hidden |= bias <= sdk.attention.MASKING_BIAS
            return own, [hidden]

        return query_extremes(logits.shape, block)

    def clear(self) -> None:
        self._terms.clear()

    def _of(self, value: Any) -> tuple[_Term, ...] | None:
        return self._terms.get(value.untyped_storage()) if _is_plain(value) else None

    def _after(
        self, op: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> tuple[_Term, ...] | None:
        operands: list[Any] = [*args[op == "where" :], None]
        first, second = operands[:2]
        swapped = op in ("add", "mul", "where") and self._of(first) is None
        product, other = (second, first) if swapped else (first, second)
        if (terms := self._of(product)) is None:
            return None
        if op == "where":
            return *terms, _Term(_expanded(args[0], result), hides=swapped)
        if op == "masked_fill":
            return *terms, _Term(_expanded(other, result))
        if op in ("add", "sub"):
            if not _is_plain(other):
                return None
            factor = kwargs.get("alpha", 1) * (-1 if op == "sub" else 1)
            return *terms, _Term(_expanded(other, result), factor)
        if op not in ("mul", "div", "tanh") or all(term.factor is None for term in terms):
            return terms
        if op == "tanh" or (isinstance(other, Tensor) and other.dim()):
            return None  # the biases could not be taken off again
        with compat.unobserved():
            scale = other if op == "mul" else 1 / other
            return tuple(term.scaled(scale) for term in terms)


def _of_product(
    op: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
) -> tuple[_Term, ...] | None:
    factors = args[1] if op == "einsum" else args[-2:]
    if result.dim() < 3 or any(x.dim() < 3 or _is_weight(x) for x in factors):
        return None
    beta = kwargs.get("beta", 1) if op == "baddbmm" else 0
    return (_Term(_expanded(args[0], result), beta),) if beta else ()


def _is_weight(tensor: Tensor) -> bool:
    return any(isinstance(x, nn.Parameter) for x in (tensor, compat.base_of(tensor)))


def _is_plain(value: Any) -> bool:
    return tensors.can_copy(value) and value.is_floating_point() and value.numel() > 0


def _expanded(values: Tensor, like: Tensor) -> Tensor:
    with compat.unobserved():
        return values.detach().expand(like.shape)


def _back(axis: int, tensor: Tensor) -> int:
    """The axis, counted from the end: a view may have merged the leading ones."""
    return axis % tensor.dim() - tensor.dim()


def _matrices(tensor: Tensor) -> tuple[int, ...]:
    return tensor.numel(), *tensor.shape[-2:]
