"""JAX: taps on a Flax transformer's forward and backward pass, one tap alone, and dispatch.

One config serves all variants, so that they can take turns call by call: it probes the sites whose
names begin with `on`.
"""

import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import (
    QUICK,
    Step,
    agent_seconds,
    compare,
    judge,
    ready,
    report_share,
    watching,
)
from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.jax import instrument
from tests.harness import Watch

LAYERS, WIDTH, HEADS, BATCH, LENGTH = (1, 32, 2, 2, 8) if QUICK else (6, 256, 4, 2, 128)
TAPS = 1000
CONFIG = '[probe.p]\nmatch = ["on*", "on*.**"]\ntensors = ["output", "grad"]'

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


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(x)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + FeedForward()(nn.LayerNorm()(x))


class Transformer(nn.Module):
    prefix: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for number in range(LAYERS):
            x = Block(name=f"{self.prefix}{number}")(x)
        return x


def gradient_of(name: str, mark: Mark = unmarked, marked: Any = nn.Module) -> Callable[..., Any]:
    """`mark` is given the output of each module of the classes `marked`."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output, module = method(*args, **kwargs), context.module
        wanted = isinstance(module, marked) and context.method_name == "__call__"
        return mark(output, ".".join(module.path) or "whole") if wanted else output

    def loss(layers: list[Any], x: jax.Array) -> jax.Array:
        weights = {f"{name}{number}": layer for number, layer in enumerate(layers)}
        with nn.intercept_methods(intercept):
            return jnp.mean(Transformer(name).apply({"params": weights}, x) ** 2)

    return jax.value_and_grad(loss)


def stepping(function: Callable[..., Any], *args: Any) -> Step:
    """A step lasts until our background thread has turned its readings into rows."""

    def step() -> None:
        jax.block_until_ready(function(*args))
        adapters.step()
        session.runtime.reader.drain(60)

    step()
    return step


def training(watch: Watch) -> None:
    x = jax.random.normal(jax.random.key(0), (BATCH, LENGTH, WIDTH))
    weights = list(Transformer("off").init(jax.random.key(1), x)["params"].values())
    few = (Block, nn.MultiHeadAttention, FeedForward)
    ours, theirs = "every module, statistics", "every module, jax.debug.callback"
    functions = {
        "no taps": gradient_of("off"),
        "3 inspects a layer, off": gradient_of("off", adapters.inspect, few),
        "3 inspects a layer, statistics": gradient_of("on", adapters.inspect, few),
        "3 a layer, jax.debug.callback": gradient_of("off", lambda x, _: reported(x), few),
        "every module, off": instrument(gradient_of("off")),
        ours: instrument(gradient_of("on")),
        theirs: gradient_of("off", lambda x, _: reported(x)),
    }
    steps, rows = {}, {}
    for name, function in functions.items():
        (before,) = watch.values("SELECT count(*) FROM stats")
        steps[name] = stepping(jax.jit(function), weights, x)
        rows[name] = watch.values("SELECT count(*) FROM stats")[0] - before
        sites = (11 if name == ours else 3) * LAYERS if name.endswith("statistics") else 0
        assert rows[name] == 2 * sites, rows
    targets = {name: 1.02 for name in steps if name.endswith("off")}
    targets |= {name: 1.05 for name in steps if rows[name]}
    title = f"Flax: {LAYERS} layers of width {WIDTH}, batch {BATCH}x{LENGTH}, forward and backward"
    results = compare(title, ready(steps), rounds=150, calls=1, warm_up=None, targets=targets)
    print(f"  tensors recorded in a step: {' and '.join(map(str, filter(None, rows.values())))}")
    report_share(results, ours, [theirs], agent_seconds(watch, steps[ours]))


def one_tap(watch: Watch) -> None:
    def loop(mark: Mark, name: str = "off") -> Step:
        function = jax.jit(
            lambda x: jax.lax.fori_loop(0, TAPS, lambda _, x: mark(x + 1, f"{name}.tiny"), x)
        )
        return stepping(function, jnp.zeros(4))

    def called_back(x: jax.Array, _name: str) -> jax.Array:
        jax.debug.callback(lambda _: None, x)
        return x

    steps = {
        "jax.debug.callback that does nothing": loop(called_back),
        "tap, off": loop(adapters.inspect),
        "tap, statistics": loop(adapters.inspect, "on"),
    }
    title = f"JAX: a loop of {TAPS} taps on four numbers"
    results = compare(title, ready(steps), rounds=30, calls=1)
    callback, off, on = (result.seconds / TAPS * 1e6 for result in results.values())
    spans = "SELECT epoch_us(max(time)) - epoch_us(min(time)) FROM stats WHERE site = 'on.tiny'"
    running = statistics.median(watch.values(f"{spans} GROUP BY step")) / (TAPS - 1)
    for name, cost in {
        "off": off,
        "statistics, in the running program (by the rows' times)": running,
        "statistics, with the making of its row on our thread": on,
    }.items():
        verdict = judge(callback >= 30 * cost, "30 times")
        print(f"  {name}: {cost:.2f} us, {callback / cost:.0f} times less; {verdict}")
    print(f"  a tap with its row: {judge(on <= 2, 'at most 2 us')}")


def dispatch() -> None:
    def repeated(mark: Mark) -> Step:
        function = jax.jit(lambda x: mark(x + 1, "off.tiny"))

        def run(x: jax.Array) -> jax.Array:
            for _ in range(TAPS):
                x = function(x)
            return x

        return stepping(run, jnp.zeros(4))

    steps = {"no tap": repeated(unmarked), "tap, off": repeated(adapters.inspect)}
    compare(f"JAX: {TAPS} calls of a tiny jitted function", ready(steps), rounds=30)


def main() -> None:
    with watching() as watch:
        watch(CONFIG)
        training(watch)
        one_tap(watch)
        dispatch()


if __name__ == "__main__":
    main()
