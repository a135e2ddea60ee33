"""Linen and Equinox under optax, with weights that two processes shard and donate."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from tests.adapters.jax.models import LAYERS, Gated, Stack, X, weights_of
from tests.harness import PATIENCE, ROOT, free_port

MODULE = "tests.adapters.jax.test_optax_across_processes"
OPTIMIZER = optax.adam(0.1)


def linen():
    return weights_of(Stack()), lambda weights: (Stack().apply(weights, X) ** 2).mean()


def equinox():
    return Gated(), lambda model: (jax.vmap(model)(X) ** 2).mean()


def step_of(loss):
    def step(weights, state):
        gradients = jax.grad(loss)(weights)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    return step


def train_sharded(address, rank):
    """What each of the two processes runs."""
    from debug_agent import adapters
    from debug_agent.adapters.jax import instrument

    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), ["a"])

    def split_last_axis(x):
        spec = jax.P(*[None] * (x.ndim - 1), "a") if x.ndim else jax.P()
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    for library in (linen, equinox):
        weights, loss = library()
        given = jax.tree.map(split_last_axis, (weights, OPTIMIZER.init(weights)))
        adapters.attach(run=library.__name__, required=True)
        jax.block_until_ready(jax.jit(instrument(step_of(loss)), donate_argnums=(0, 1))(*given))
        adapters.detach()


def test_merged_shards_equal_an_unsharded_step(agent):
    tensors = '["weight", "weight_grad", "optimizer_state"]'
    agent.start(f'[probe.p]\nmatch = ["layers.mix", "parts.0"]\ntensors = {tensors}')
    address, env = f"127.0.0.1:{free_port()}", {"JAX_NUM_CPU_DEVICES": 1, "PYTHONPATH": ROOT}
    ranks = [
        agent.spawn([sys.executable, "-m", MODULE, address, rank], env, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    for rank in ranks:
        errors = rank.communicate(timeout=PATIENCE)[1]
        assert rank.returncode == 0, errors.decode()

    for library, name, layers_of, layers in [
        (linen, "kernel", lambda tree: tree["params"]["layers"]["mix"]["kernel"], LAYERS),
        (equinox, "weight", lambda tree: [tree.parts[0].weight], 1),
    ]:
        weights, loss = library()
        _, (adam, _) = jax.jit(step_of(loss))(weights, OPTIMIZER.init(weights))
        trees = {
            ("weight", name): weights,
            ("weight_grad", name): jax.grad(loss)(weights),
            ("optimizer_state", f"{name}.mu"): adam.mu,
            ("optimizer_state", f"{name}.nu"): adam.nu,
        }
        expected = {
            (*key, layer): np.linalg.norm(np.asarray(layers_of(tree)[layer], np.float64))
            for key, tree in trees.items()
            for layer in range(layers)
        }
        rows = agent.rows(f"FROM merged_stats WHERE run = '{library.__name__}'")
        rows = [row for row in rows if row["path"].startswith(name)]
        found = {(row["tensor"], row["path"], row["call"]): row["l2"] for row in rows}
        assert found == pytest.approx(expected, rel=1e-4)
        assert len(rows) == len(expected)
        assert all(row["complete"] and row["numel"] == 16 for row in rows)


if __name__ == "__main__":
    train_sharded(sys.argv[1], int(sys.argv[2]))
