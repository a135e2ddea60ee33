"""Puts taps on the arrays of a nested value."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from debug_agent.adapters.jax.trace.linen import hide_taps_from_scan
from debug_agent.adapters.jax.trace.taps import Tap, Visit, hook_p, sink_p
from debug_agent.adapters.sdk import leaves

Opaque = tuple[type, ...]
"""Types that are not looked into."""


def tap_inputs(visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any], skip: Opaque) -> None:
    """A lone positional input has the empty path, as a lone output has."""
    value = args[0] if len(args) == 1 and not kwargs else dict(enumerate(args)) | kwargs
    for number, (path, array) in enumerate(arrays(value, skip)):
        sink_p.bind(array, tap=Tap(visit, "input", path, edge="" if number else "start"))


def tap_outputs(visit: Visit, value: Any, skip: Opaque = (), image: tuple[int, ...] = ()) -> Any:
    """Returns the value to use from here on, so that its gradients pass through our hooks.

    `image` is the shape that the latest convolution has made, if its channels come first.
    """
    hide_taps_from_scan()
    found = arrays(value, skip)
    for number, (path, array) in enumerate(found, 1):
        edge = "end" if number == len(found) else ""
        is_image = image and (array.ndim, array.shape[:1]) == (len(image), image[:1])
        axis = -len(image) if is_image else -1
        sink_p.bind(array, tap=Tap(visit, "output", path, edge=edge, unit_axis=axis))

    def hook(path: str, array: Any) -> Any:
        if isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.inexact):
            return hook_p.bind(array, tap=Tap(visit, "grad", path, "backward"), linear=False)
        return array

    return _map(hook, value, "", skip)


def arrays(value: Any, skip: Opaque = ()) -> list[tuple[str, jax.Array]]:
    found: list[tuple[str, jax.Array]] = []

    def collect(path: str, array: jax.Array) -> jax.Array:
        found.append((path, array))
        return array

    _map(collect, value, "", skip)
    return found


def is_readable(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _map(function: Callable[[str, Any], Any], value: Any, path: str, skip: Opaque) -> Any:
    """Unlike `jax.tree.map`, it keeps a dict's order, and any container that has not changed."""
    if isinstance(value, jax.Array):
        return function(path, value) if is_readable(jax.typeof(value)) else value
    if isinstance(value, skip):
        return value
    prefix = path and path + "."
    if type(value) is dict:
        mapped = {key: _map(function, x, f"{prefix}{key}", skip) for key, x in value.items()}
        return value if all(mapped[key] is x for key, x in value.items()) else mapped
    items, tree = jax.tree.flatten_with_path(value, is_leaf=lambda x: x is not value)
    if items and items[0][1] is value:  # no pytree, so it can be read but not rebuilt
        for inner, array in leaves(value, jax.Array):
            _map(function, array, prefix + inner, skip)
        return value
    names = (jax.tree_util.keystr(keys, simple=True) for keys, _ in items)
    new = [_map(function, x, prefix + n, skip) for n, (_, x) in zip(names, items, strict=True)]
    same = all(a is b for a, (_, b) in zip(new, items, strict=True))
    return value if same else jax.tree.unflatten(tree, new)
