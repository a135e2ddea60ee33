import jax
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from weights import BATCHES, CLASSES, HIDDEN, WIDTH, runs

from debug_agent import adapters
from debug_agent.adapters.jax import instrument


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(HIDDEN, name="up")(nn.LayerNorm(epsilon=1e-5, name="norm")(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(hidden, approximate=False))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CLASSES, name="head")(Block(name="second")(Block(name="first")(x)))


def parameters(weights):
    renamed = {
        name.replace("weight", "kernel" if array.ndim == 2 else "scale"): array.T
        for name, array in weights.items()
    }
    return {"params": unflatten_dict(renamed, sep=".")}


for run, weights in runs():
    adapters.attach(run=run, required=True)
    apply = jax.jit(instrument(Net().apply))
    for batch in BATCHES:
        apply(parameters(weights), batch).block_until_ready()
    adapters.detach()
