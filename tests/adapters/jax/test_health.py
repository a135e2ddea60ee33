"""Health figures of weights sharded over one axis of a mesh, and replicated over another."""

import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from debug_agent.adapters.jax import instrument
from debug_agent.agent.analysis.health import health

CONFIG = """
    probe.p = {match = "**", tensors = ["weight_grad", "update", "weight"]}
    rule.update_ratio = {when = "threshold", stat = "update_ratio", above = 0}
    rule.grad_norm = {when = "threshold", stat = "grad_norm", tensors = "weight_grad", above = 0}
"""


def norm(tree):
    return np.sqrt(sum(np.square(np.asarray(x, np.float64)).sum() for x in jax.tree.leaves(tree)))


def test_the_command_and_rules_merge_shards_and_count_replicas_once(watch):
    model, x = nn.Sequential([nn.Dense(8)]), np.linspace(-1, 2, 12, dtype="f4").reshape(2, 6)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    weights = model.init(jax.random.key(0), x)
    weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec("model")))
    gradient = jax.grad(lambda weights: (model.apply(weights, x) ** 2).sum())
    size = norm(gradient(weights))
    expected = {"grad_norm": size, "update_ratio": 0.5 * size / norm(weights)}

    watch(CONFIG)
    step = jax.jit(instrument(lambda old: jax.tree.map(lambda w, g: w - g / 2, old, gradient(old))))
    jax.block_until_ready(step(step(weights)))
    fired = watch.values("SELECT cause, details FROM events WHERE kind = 'rule'")
    assert {rule: json.loads(d)["value"] for rule, d in fired} == pytest.approx(expected, rel=1e-5)
    assert watch.values("SELECT max(shard.replica) FROM stats") == [1]
    (curves,) = health(watch.agent.store(), watch.run).layers.values()
    assert {name: c.values[0] for name, c in curves.items()} == pytest.approx(expected, rel=1e-5)
