"""The action `histogram` in jitted programs, and the merging of its shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.adapters.jax.test_portable import costly
from tests.reference import assert_histogram

CONFIG = '[probe.p]\nmatch = "x*"\nactions = ["histogram"]\n[probe.plain]\nmatch = "y"'


def look(*arrays):
    adapters.inspect(arrays[0], "y")
    return [adapters.inspect(array, f"x{number}") for number, array in enumerate(arrays)]


def spread(*shape):
    chance = np.random.default_rng(0)
    values = np.exp2(chance.normal(0, 8, shape).round()) * chance.choice([0, 1, -1, 1.5], shape)
    values.flat[:2] = np.nan, -np.inf
    return values


def test_floats_and_integers(watch, path):
    watch(CONFIG)
    with jax.enable_x64(True):
        arrays = [spread(600).astype(dtype) for dtype in (np.float32, jnp.bfloat16)]
        arrays += [spread(600) ** 9, np.arange(-2, 515), np.array(True), np.zeros(0, np.float32)]
        jax.jit(instrument(look))(*arrays)
    for row, array in zip(watch.rows("FROM histograms ORDER BY site"), arrays, strict=True):
        assert_histogram(row, array)


@pytest.mark.parametrize("rows", [8, 7])
def test_shards_merge_exactly_and_replicas_count_once(watch, path, rows):
    """XLA pads the shards of seven rows."""
    watch(CONFIG)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ["a", "b"])
    halves = jax.NamedSharding(mesh, jax.P("a"))
    arrays = spread(8, 50).astype(np.float32), np.arange(400, dtype=np.int32).reshape(8, 50) % 9

    def program(*arrays):
        look(*(jax.lax.with_sharding_constraint(x[:rows], halves) for x in arrays))

    placed = jax.device_put(arrays, halves)
    jax.jit(instrument(program))(*placed)
    merged = watch.rows("FROM merged_histograms ORDER BY site")
    statistics = watch.rows("FROM merged_stats WHERE site <> 'y' ORDER BY site")
    for row, figures, array in zip(merged, statistics, arrays, strict=True):
        assert_histogram(row, array[:rows])
        assert (row["shards"], row["complete"]) == (2, True)
        assert figures | row == row | figures  # the columns that both have are equal


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_counts_only_if_asked_and_never_calls_the_host(watch, platform):
    for config, scatters in ((CONFIG.replace("histogram", "stats"), False), (CONFIG, True)):
        watch(config)
        traced = jax.jit(instrument(look)).trace(np.ones(4, np.float32))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("scatter" in text, costly(text)) == (scatters, {})
