"""Small models in linen, NNX and Equinox, and a plain training step."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from debug_agent.adapters.jax import instrument

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
LAYERS = 3


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        gain = self.param("gain", nn.initializers.ones, (4,))
        return jnp.tanh(nn.Dense(4, name="mix")(x)) * jnp.sqrt(gain), None


class Stack(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(Layer), length=LAYERS, **options)(name="layers")(x, None)
        return nn.Dense(2, name="head")(x)


class Normed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up, self.norm = nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.up(x)))


class Gated(eqx.Module):
    parts: list
    table: eqx.nn.Embedding
    mask: jax.Array

    def __init__(self):
        self.parts = [eqx.nn.Linear(4, 4, key=jax.random.key(i)) for i in range(2)]
        self.table = eqx.nn.Embedding(2, 4, key=jax.random.key(2))
        self.mask = jnp.array([0, 0, 0, -jnp.inf])

    def __call__(self, x):
        return self.table.weight @ (self.parts[0](x) * jax.nn.softmax(self.parts[1](x) + self.mask))


def weights_of(model):
    """Seeded values in the shapes that `init` would give, without compiling it."""
    shapes, rng = jax.eval_shape(model.init, jax.random.key(0), X), np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.uniform(0.1, 0.6, s.shape).astype(s.dtype), shapes)


def descent(loss, **options):
    """A jitted step of gradient descent on `loss(weights, *batch)`."""

    def step(weights, *batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), value

    return jax.jit(instrument(step), **options)
