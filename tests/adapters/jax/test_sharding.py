import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.reference import assert_statistics

ALL = '[probe.all]\nmatch = "**"\nactions = ["stats", "dump"]\ntensors = ["output", "grad"]'
X = np.arange(32, dtype=np.float32).reshape(8, 4) - 9
P = jax.P


def put(array, spec, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def collectives(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return Counter(re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text))


def check_whole(watch, where, array, shards):
    (merged,) = watch.rows(f"SELECT * FROM merged_stats WHERE {where}")
    assert (merged["shards"], merged["complete"]) == (shards, True)
    assert_statistics(merged, array)
    dumps = watch.rows(f"SELECT * FROM dumps WHERE {where}")
    assert sorted(row["shard"]["device"] for row in dumps) == [f"cpu:{i}" for i in range(4)]
    assert sum(row["shard"]["replica"] == 0 for row in dumps) == shards
    np.testing.assert_array_equal(watch.agent.store().load(dumps[0]), array)


def double(x):
    return adapters.inspect(2 * x, "h")


def test_b13_each_device_records_its_shard_under_jit(watch, path, partitioner):
    xs = [put(X, spec) for spec in (P(), P("b"), P("b", "a"))]
    unprobed = jax.jit(lambda xs: [2 * x for x in xs])(xs)
    watch(ALL)
    results = jax.jit(lambda xs: [double(x) for x in xs])(xs)
    rows = {(row["call"], row["shard"]["device"]): row for row in watch.stats()}
    for call, result in enumerate(results):
        assert result.sharding.is_equivalent_to(unprobed[call].sharding, 2)
        for shard in result.addressable_shards:
            row = rows[call, f"cpu:{shard.device.id}"]
            assert row["shard"]["offset"] == [part.start or 0 for part in shard.index]
            assert_statistics(row, shard.data)
        check_whole(watch, f"call = {call}", 2 * X, X.size // shard.data.size)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_b13_shard_map_with_gradients(watch, path, kind):
    def local(x):
        total = adapters.inspect((double(x) ** 2).sum(), "partial")
        return jax.lax.psum(total, "a")

    x = put(X, P(None, "a"), kind)
    watch(ALL)
    with jax.set_mesh(x.sharding.mesh):
        jax.jit(jax.grad(jax.shard_map(local, in_specs=P(None, "a"), out_specs=P())))(x)
    check_whole(watch, "site = 'h' AND tensor = 'output'", 2 * X, 2)
    check_whole(watch, "site = 'h' AND tensor = 'grad'", 4 * X, 2)
    halves = [(4 * half**2).sum() for half in np.split(X, 2, axis=1)]
    check_whole(watch, "site = 'partial' AND tensor = 'output'", np.array(halves), 2)


def test_shard_map_over_some_axes(watch, path):
    x = put(X, P("a", "b"))
    watch(ALL)
    mapped = jax.shard_map(
        double, mesh=x.sharding.mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
    )
    jax.jit(mapped)(x)
    check_whole(watch, "true", 2 * X, 4)


def test_shard_map_under_gspmd_and_pmap(watch, partitioner):
    x = put(X, P(("b", "a")))
    watch(ALL)
    spec = x.sharding.spec
    jax.jit(jax.shard_map(double, mesh=x.sharding.mesh, in_specs=spec, out_specs=spec))(x)
    adapters.step()
    jax.pmap(double)(X.reshape(4, 2, 4))
    check_whole(watch, "step = 0", 2 * X, 4)
    check_whole(watch, "step = 1", 2 * X, 4)


def test_explicit_sharding_in_a_scan_and_outside_jit(watch, path):
    x = put(X, P("a", "b"), AxisType.Explicit)
    watch(ALL)
    with jax.set_mesh(x.sharding.mesh):
        jax.jit(lambda x: jax.lax.scan(lambda c, _: (double(c), None), x, length=2)[0])(x)
        double(x)
    for call, factor in enumerate([2, 4, 2]):
        check_whole(watch, f"call = {call}", factor * X, 4)


def test_a_sharded_batch_that_vmap_keeps_in_the_last_dimension(watch, path):
    x = put(X, P("a", "b"))
    watch(ALL)
    jax.jit(jax.vmap(double, in_axes=1, out_axes=1))(x)
    check_whole(watch, "true", 2 * X.T, 4)


def test_padding_of_an_uneven_shard_is_left_out(watch, path):
    x = put(X, P())

    def f(x):
        uneven = jax.lax.with_sharding_constraint(x[:5], jax.NamedSharding(mesh, P(("a", "b"))))
        return double(uneven).sum()

    mesh = x.sharding.mesh
    watch(ALL)
    jax.jit(f)(x)
    assert sorted(row["shape"][0] for row in watch.stats()) == [0, 1, 2, 2]
    check_whole(watch, "true", 2 * X[:5], 4)


def test_b13_probes_add_no_collective(watch, path, partitioner):
    def loss(weights, x):
        with jax.named_scope("up"):
            hidden = jnp.tanh(x @ weights[0])
        with jax.named_scope("down"):
            y = adapters.inspect(hidden @ weights[1], "y")
        with jax.named_scope("loss"):  # `grad` throws it away, and its all-reduce with it
            return (y**2).mean()

    weights = put(X.T / 99, P(None, "b")), put(X / 99, P("b"))
    x = put(X, P("a"))
    plain = collectives(jax.grad(loss), weights, x)
    expected = jax.jit(jax.grad(loss))(weights, x)
    watch(ALL)
    assert collectives(instrument(jax.grad(loss)), weights, x) == plain != Counter()
    result = jax.jit(instrument(jax.grad(loss)))(weights, x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), result, expected)
    assert {row["site"] for row in watch.stats()} >= {"up", "down", "y"}
