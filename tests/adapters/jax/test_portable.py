"""What the accelerator path adds to a program, shown on CPU and by lowering for other devices."""

import re
import threading
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from debug_agent import adapters
from debug_agent.adapters.core.record import portable
from debug_agent.adapters.jax import instrument
from tests.reference import assert_statistics, checksum

STATS = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'
DUMP = '\n[probe.one]\nmatch = "h"\nactions = ["dump"]'
X = np.arange(32, dtype=np.float32).reshape(8, 4) / 16 - 1


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("DEBUG_AGENT_PORTABLE", "1")


def sharded(array, *spec):
    return jax.device_put(
        array, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["a"]), jax.P(*spec))
    )


def costly(text):
    """The conditionals, callbacks and collectives in StableHLO or in compiled HLO."""
    conditional = r"stablehlo\.(?:case|if)\b| conditional\("
    callback = r"python_[cg]pu_callback|stablehlo\.(?:send|recv)\b"
    collective = r"[ .](?:all.gather|all.reduce|all.to.all|collective.permute|reduce.scatter)\b"
    return Counter(re.findall(f"{conditional}|{callback}|{collective}", text))


def bump(x):
    return adapters.inspect(x + 1, "h")


def nested(x):
    """A tap under each of the transforms that could bring a conditional of ours."""

    def loss(x):
        with jax.named_scope("columns"):
            x = jax.vmap(bump, in_axes=1, out_axes=1)(x)
        x = lax.scan(jax.checkpoint(lambda c, _: (jnp.sin(bump(c)), None)), x, length=2)[0]
        return lax.cond(x[0, 0] > 0, bump, jnp.cos, x).sum()

    return lax.while_loop(lambda c: c[0, 0] < 2, bump, jax.grad(loss)(x))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_statistics_add_no_conditional_or_callback_on_an_accelerator(watch, monkeypatch, platform):
    def lowered():
        traced = jax.jit(instrument(nested)).trace(X)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    monkeypatch.delenv("DEBUG_AGENT_PORTABLE")
    plain = lowered()
    measuring = STATS + '\nactions = ["checksum", "print"]\n[rule.r]\nwhen = "nonfinite"'
    for config in ("", measuring):
        watch(config)
        text = lowered()
        assert text.count("is_finite") > plain.count("is_finite")
        assert costly(text) == costly(plain) == {"stablehlo.case": 2}
        assert "custom_call" not in text


def test_sharded_statistics_add_no_conditional_callback_or_collective(watch, partitioner):
    def step(x):
        uneven = lax.with_sharding_constraint(x[:5], x_sharding)
        local = jax.shard_map(bump, mesh=x_sharding.mesh, in_specs=spec, out_specs=spec)(x)
        return adapters.inspect(uneven, "uneven").sum(), local

    x = sharded(X, "a")
    x_sharding, spec = x.sharding, x.sharding.spec
    plain = jax.jit(step).lower(x).compile()
    watch(STATS + '\nactions = ["checksum"]')
    compiled = jax.jit(step).lower(x).compile()
    assert costly(compiled.as_text()) == costly(plain.as_text())
    assert compiled.output_shardings == plain.output_shardings
    compiled(x)
    rows = watch.stats()
    assert len(rows) == 8
    for row in rows:
        start, whole = row["shard"]["offset"][0], X[:5] if row["site"] == "uneven" else X + 1
        assert_statistics(row, whole[start : start + 2])
        assert row["checksum"] == checksum(whole[start : start + 2])


def test_rows_equal_those_of_the_native_path(watch, monkeypatch):
    def rows():
        watch(STATS)
        jax.jit(instrument(nested))(X)
        varying = ("run", "time", "seq")
        return [{k: v for k, v in row.items() if k not in varying} for row in watch.stats()]

    found = rows()
    monkeypatch.delenv("DEBUG_AGENT_PORTABLE")
    expected = rows()
    assert len(found) == len(expected) > 10
    for row, native in zip(found, expected, strict=True):
        figures = {key: pytest.approx(native[key], abs=1e-5) for key in ("mean", "std", "l2")}
        assert row == native | figures


def test_a_callback_is_there_only_while_the_config_asks_for_a_dump(watch, compilations):
    def callbacks(config):
        watch.edit(config)
        adapters.step()
        step(X)
        return step.lower(X).as_text().count("@xla_ffi_python_cpu_callback")

    step = jax.jit(lambda x: adapters.inspect(bump(x), "other"))
    watch()
    step(X)
    assert [callbacks(c) for c in (STATS, STATS + DUMP, STATS, "")] == [0, 1, 0, 0]
    assert len(compilations) == 3
    assert [row["step"] for row in watch.stats("site = 'h'")] == [1, 2, 3]
    (dump,) = watch.dumps()
    np.testing.assert_array_equal(dump["value"], X + 1)


def test_a_dump_keeps_its_limit_for_the_program_that_can_make_it(watch):
    """The call at which an edit takes effect has already chosen the old program."""
    step = jax.jit(instrument(bump))
    watch(STATS)
    step(X)
    watch.edit(STATS + DUMP + "\nlimit = 1")
    for _ in range(3):
        step(X)
    assert [row["step"] for row in watch.stats("site = 'h'")] == [0, 1, 2, 3]
    assert [row["step"] for row in watch.dumps()] == [2]
    assert watch.probe("one")["dropped"] == 1


def test_each_kind_of_launch_hands_over_its_readings_unread(watch, monkeypatch):
    waits = []
    for name in ("block_until_ready", "__array__"):
        kind = type(jnp.zeros(()))
        original = getattr(kind, name)

        def noting(self, *args, _original=original, **kwargs):
            waits.append(threading.current_thread().name)
            return _original(self, *args, **kwargs)

        monkeypatch.setattr(kind, name, noting)
    watch(STATS)
    step = jax.jit(lambda x: {"x": bump(x)})
    for launch in (step, step.lower(X).compile()):
        assert [list(launch(X + n)) for n in range(3)] == [["x"]] * 3  # slow, then the fast path
    assert adapters.flush()
    assert set(waits) == {"debug-agent reader"}
    assert [row["min"] for row in watch.stats()] == [0, 1, 2] * 2
    adapters.detach()
    np.testing.assert_array_equal(step(X)["x"], X + 1)
    np.testing.assert_array_equal(step(jax.device_put(X))["x"], X + 1)


@pytest.mark.parametrize("shape", [(2**31,), (2**17, 3 * 2**15)])
def test_counts_of_a_shard_with_billions_of_elements(watch, monkeypatch, shape):
    """XLA never makes the shard: four elements are reduced, and counted as if they repeated."""
    pattern, reduce, size = np.float32([0, 0, np.nan, 3]), portable.reduce, int(np.prod(shape))

    def repeated(xp, x):
        assert x.shape == shape
        counts, floats = reduce(xp, xp.asarray(pattern))
        return [count * (size // 4) for count in counts], floats

    monkeypatch.setattr(portable, "reduce", repeated)
    watch(STATS)
    step = jax.jit(lambda x: adapters.inspect(jnp.broadcast_to(x, shape), "h").ndim)
    compiled = step.lower(1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    compiled(1.0)
    (row,) = watch.stats()
    counts = [row[key] for key in ("shape", "numel", "zeros", "nan", "inf")]
    assert counts == [list(shape), size, size // 2, size // 4, 0]
