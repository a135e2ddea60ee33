"""Whole JAX training steps for `bench_default`. Each function builds one, and describes it."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from benchmarks.measure import Step
from debug_agent.adapters.jax import instrument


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
