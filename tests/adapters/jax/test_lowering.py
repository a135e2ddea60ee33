"""Arguments keep their positions, whether JAX drops the unused ones before our rewrite or after."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from debug_agent import adapters
from debug_agent.adapters.jax import compat, instrument
from debug_agent.agent import presets
from debug_agent.agent.analysis.why import why
from tests.harness import PATIENCE

X = np.float32([1, 4, 9])
UNUSED = np.full(3, 5, np.float32)


def step(unused, w, also_unused, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sqrt(w * x).sum())(w)
    return w - gradient, loss


def test_a_replay_gets_the_arguments_that_follow_unused_ones(watch):
    expected = jax.jit(step)(UNUSED, X, UNUSED, X)
    watch(presets.DEFAULT)
    train = jax.jit(instrument(step))
    jax.tree.map(np.testing.assert_array_equal, train(UNUSED, X, UNUSED, X), expected)
    for _ in range(2):
        train(UNUSED, X, UNUSED, -X)
    assert adapters.flush(PATIENCE)
    fault = why(watch.agent.store(), watch.run).fault
    assert (fault["step"], fault["op"]) == (1, "sqrt")
    assert "incompatible" not in watch.status()["frameworks"]["jax"]


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_refs_are_written_beside_unused_arguments(watch, path, ahead_of_time):
    def add(unused, given, x):
        given[...] += adapters.inspect(x, "x")
        closed_over[...] += 2 * x
        return x + 1

    given, closed_over = jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.zeros(3))
    watch('[probe.p]\nmatch = "x"')
    arguments, call = (UNUSED, given, X), jax.jit(add)
    call = call.lower(*arguments).compile() if ahead_of_time else call
    for _ in range(3):
        np.testing.assert_array_equal(call(*arguments), X + 1)
    np.testing.assert_array_equal([given[...], closed_over[...]], [3 * X, 6 * X])
    assert [row["max"] for row in watch.stats("site = 'x'")] == [9] * 3


def test_a_program_runs_if_jax_does_not_count_our_argument(watch, monkeypatch):
    def miscounting(*arguments, **options):
        lowered = lower(*arguments, **options)
        lowered.compile_args["kept_var_idx"] = frozenset([0])
        return lowered

    lower = getattr(*compat.LOWER)
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    monkeypatch.setattr(*compat.LOWER, miscounting)
    watch('[probe.p]\nmatch = "x"')
    assert jax.jit(lambda x: adapters.inspect(x, "x") + 1)(X).tolist() == [2, 5, 10]
    assert "incompatible" in watch.status()["frameworks"]["jax"]
    adapters.detach()
