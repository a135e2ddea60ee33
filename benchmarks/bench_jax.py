"""JAX: taps on a transformer's forward and backward pass, one tap alone, and dispatch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import QUICK, Variant, compare, judge, watching
from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.harness import Watch

LAYERS, WIDTH, HEADS, BATCH, LENGTH = (1, 32, 2, 2, 8) if QUICK else (6, 256, 4, 4, 128)
TAPS = 1000
STATS = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'

Mark = Callable[[jax.Array, str], jax.Array]


def unmarked(x: jax.Array, _name: str) -> jax.Array:
    return x


def host_statistics(value: Any) -> None:
    array = np.asarray(value)
    finite = array[np.isfinite(array)]
    np.isnan(array).sum(), (array == 0).sum(), np.linalg.norm(finite)
    finite.min(), finite.max(), finite.mean(), finite.std()


@jax.custom_vjp
def reported(x: jax.Array) -> jax.Array:
    """What a tap does, by `jax.debug.callback`."""
    jax.debug.callback(host_statistics, x)
    return x


reported.defvjp(lambda x: (reported(x), None), lambda _, gradient: (reported(gradient),))


def transformer(mark: Mark) -> Callable[..., Any]:
    """Each layer's attention, feed-forward block and output are marked."""

    def attend(x: jax.Array, qkv: jax.Array, out: jax.Array) -> jax.Array:
        heads = (jax.nn.standardize(x) @ qkv).reshape(BATCH, LENGTH, 3 * HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        return mixed.reshape(x.shape) @ out

    def loss(layers: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        for number, (qkv, out, up, down) in enumerate(layers):
            with jax.named_scope(f"layer{number}"):
                with jax.named_scope("attention"):
                    attended = mark(attend(x, qkv, out), f"{number}.attention")
                x = x + attended
                with jax.named_scope("mlp"):
                    fed = mark(jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, f"{number}.mlp")
                x = mark(x + fed, str(number))
        return jnp.mean(x**2)

    return jax.value_and_grad(loss)


def under(watch: Watch, config: str, function: Callable[..., Any], *args: Any) -> Variant:
    """One attachment serves all variants, so that nothing is compiled twice."""

    @contextmanager
    def variant() -> Iterator[Callable[[], object]]:
        watch.edit(config)
        adapters.step()

        def step() -> None:
            jax.block_until_ready(function(*args))
            adapters.step()

        yield step
        adapters.flush()

    return variant


def training(watch: Watch) -> None:
    chance = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(chance.normal(0, shape[-2] ** -0.5, shape), jnp.float32)

    shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
    args = [[normal(*s) for s in shapes] for _ in range(LAYERS)], normal(BATCH, LENGTH, WIDTH)
    tapped, scoped = (
        jax.jit(transformer(adapters.inspect)),
        jax.jit(instrument(transformer(unmarked))),
    )
    variants = {
        "no taps": ("", jax.jit(transformer(unmarked))),
        "inspect, off": ("", tapped),
        "inspect, statistics": (STATS, tapped),
        "instrument, off": ("", scoped),
        "instrument, statistics": (STATS, scoped),
        "jax.debug.callback, statistics": ("", jax.jit(transformer(lambda x, _: reported(x)))),
    }
    compare(
        f"JAX: forward and backward of {LAYERS} layers, {3 * LAYERS} sites with their gradients",
        {name: under(watch, *variant, *args) for name, variant in variants.items()},
        rounds=12,
        calls=2,
        targets={name: 1.02 if "off" in name else 1.05 for name in list(variants)[1:5]},
    )


def one_tap(watch: Watch) -> None:
    def loop(mark: Mark) -> Any:
        return jax.jit(lambda x: jax.lax.fori_loop(0, TAPS, lambda _, x: mark(x + 1, "tiny"), x))

    def called_back(x: jax.Array, _name: str) -> jax.Array:
        jax.debug.callback(lambda _: None, x)
        return x

    x, tapped = jnp.zeros(4), loop(adapters.inspect)
    results = compare(
        f"JAX: a loop of {TAPS} taps on four numbers",
        {
            "jax.debug.callback that does nothing": under(watch, "", loop(called_back), x),
            "tap, off": under(watch, "", tapped, x),
            "tap, statistics": under(watch, STATS, tapped, x),
        },
        rounds=8,
        calls=1,
    )
    for name in ("tap, off", "tap, statistics"):
        cost, times = results[name].seconds / TAPS * 1e6, 1 / results[name].ratio
        print(f"  {name}: {cost:.2f} us, {times:.0f} times less  {judge(times >= 30, '30 times')}")


def dispatch(watch: Watch) -> None:
    def repeated(mark: Mark) -> Callable[[jax.Array], jax.Array]:
        function = jax.jit(lambda x: mark(x + 1, "tiny"))

        def run(x: jax.Array) -> jax.Array:
            for _ in range(TAPS):
                x = function(x)
            return x

        return run

    marks: dict[str, Mark] = {"no tap": unmarked, "tap, off": adapters.inspect}
    compare(
        f"JAX: {TAPS} calls of a tiny jitted function",
        {name: under(watch, "", repeated(mark), jnp.zeros(4)) for name, mark in marks.items()},
        rounds=10,
    )


def main() -> None:
    with watching() as watch:
        watch()
        for benchmark in (training, one_tap, dispatch):
            benchmark(watch)


if __name__ == "__main__":
    main()
