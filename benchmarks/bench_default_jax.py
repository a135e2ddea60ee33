"""What the default config costs a JAX training step, in processor time over all threads.

Attaching clears JAX's caches, so each variant has a process of its own, and the two take turns.
A turn is long enough to include the periodic copy and check of the state.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from benchmarks.measure import QUICK, Step, compare, ready, watching
from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from debug_agent.agent import presets

BARE, DEFAULT = "bare", "the default config"
STEPS = 4 if QUICK else 128
"""In one turn."""


def deep_mlp() -> Step:
    """12 layers of width 128 with Adam. The program waits for each loss."""
    layers = [part for _ in range(12) for part in (nn.Dense(128), nn.LayerNorm(), nn.gelu)]
    model, optimizer = nn.Sequential(layers), optax.adam(1e-4)
    x = jax.random.normal(jax.random.key(0), (128, 128))
    state = [weights := model.init(jax.random.key(1), x), optimizer.init(weights)]

    @jax.jit
    @instrument
    def update(weights: Any, moments: Any, x: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(lambda w: (model.apply(w, x) ** 2).mean())(weights)
        change, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, change), moments, loss

    def step() -> None:
        *state[:], loss = update(*state, x)
        loss.block_until_ready()

    return step


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = nn.Embed(256, 64)(tokens), nn.make_causal_mask(tokens)
        for _ in range(2):
            x += nn.SelfAttention(num_heads=4)(nn.RMSNorm()(x), mask)
            x += nn.Dense(64)(nn.silu(nn.Dense(256)(nn.RMSNorm()(x))))
        return nn.Dense(256)(x)


def donated_decoder() -> Step:
    """A language model whose TrainState is donated, with a new NumPy batch for each step."""
    model, chance = Decoder(), np.random.default_rng(0)
    weights = model.init(jax.random.key(0), np.zeros((4, 32), np.int32))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    state = [TrainState.create(apply_fn=model.apply, params=weights, tx=optimizer)]

    @partial(jax.jit, donate_argnums=0)
    @instrument
    def update(state: Any, tokens: jax.Array) -> Any:
        def loss_of(weights: Any) -> jax.Array:
            logits = state.apply_fn(weights, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), {"loss": loss}

    def step() -> None:
        state[0], metrics = update(state[0], chance.integers(256, size=(4, 33), dtype=np.int32))
        float(metrics["loss"])

    return step


MODELS: dict[str, Callable[[], Step]] = {"deep_mlp": deep_mlp, "donated_decoder": donated_decoder}


def serve(model: str, variant: str) -> None:
    """For each line of input, takes a turn, and prints the processor time of a step."""
    if variant == DEFAULT:
        adapters.attach(required=True)
    step = MODELS[model]()
    for _ in sys.stdin:
        began = time.process_time()
        for _ in range(STEPS):
            step()
        print((time.process_time() - began) / STEPS, flush=True)


@contextmanager
def served(model: str, variant: str, seconds: list[float]) -> Iterator[Step]:
    """Yields a function that has another process take a turn, and adds its time to `seconds`."""
    command = [sys.executable, "-m", "benchmarks.bench_default_jax", model, variant]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def turn() -> None:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            seconds.append(float(process.stdout.readline()))

        turn()  # compiles
        yield turn


def main() -> None:
    seconds: list[float] = []
    with watching() as watch:
        watch.agent.edit(presets.DEFAULT)
        for name, model in MODELS.items():
            with ExitStack() as stack:
                turns = {v: stack.enter_context(served(name, v, seconds)) for v in (BARE, DEFAULT)}
                compare(
                    f"{name}: {model.__doc__} Processor time, over turns of {STEPS} steps",
                    ready(turns),
                    rounds=8,
                    calls=1,
                    warm_up=None,
                    targets={DEFAULT: 1.05},
                    clock=partial(sum, seconds),
                )


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
