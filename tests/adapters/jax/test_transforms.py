"""`inspect` under each transform, on both paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from debug_agent import adapters
from tests.reference import assert_statistics

pytestmark = pytest.mark.usefixtures("path")

BOTH = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'
X = np.array([0.5, -1.0, 2.0], np.float32)


def cube(x):
    return (adapters.inspect(2 * x, "h") ** 3).sum()


def check(watch, expected):
    """Compares all rows, in order, with (phase, call, array)."""
    rows = watch.stats()
    assert [(row["phase"], row["call"]) for row in rows] == [entry[:2] for entry in expected]
    for row, (phase, _, array) in zip(rows, expected, strict=True):
        assert row["tensor"] == ("grad" if phase == "backward" else "output")
        assert row["shape"] == list(np.shape(array))
        assert_statistics(row, array)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_value_and_gradient(watch, wrap):
    watch(BOTH)
    np.testing.assert_array_equal(wrap(jax.grad(cube))(X), 24 * X**2)
    check(watch, [("forward", 0, 2 * X), ("backward", 0, 12 * X**2)])


def test_grad_around_jit(watch):
    watch(BOTH)
    jax.grad(jax.jit(cube))(X)
    check(watch, [("forward", 0, 2 * X), ("backward", 0, 12 * X**2)])


def test_jvp_records_the_primal(watch):
    watch(BOTH)
    _, tangent = jax.jit(lambda x: jax.jvp(cube, [x], [x]))(X)
    assert tangent == (24 * X**3).sum()
    check(watch, [("forward", 0, 2 * X)])


def test_higher_order_grad_records_the_first_derivative_once(watch):
    watch(BOTH)
    second = jax.jit(jax.grad(lambda x: jax.grad(cube)(x).sum()))(X)
    np.testing.assert_array_equal(second, 48 * X)
    check(watch, [("forward", 0, 2 * X), ("backward", 0, 12 * X**2)])


def test_vmap_records_the_batch_first(watch):
    watch(BOTH)
    batch = np.stack([X, 2 * X], axis=1)
    jax.jit(jax.vmap(jax.grad(cube), in_axes=1))(batch)
    check(watch, [("forward", 0, 2 * batch.T), ("backward", 0, 12 * batch.T**2)])


@pytest.mark.parametrize("unroll", [1, 2])
def test_b11_grad_of_scan_pairs_each_gradient_with_its_iteration(watch, unroll):
    def f(x):
        step = lambda c, _: (adapters.inspect(2 * c, "h"), None)  # noqa: E731
        return (lax.scan(step, x, length=3, unroll=unroll)[0] * X).sum()

    watch(BOTH)
    jax.jit(jax.grad(f))(X)
    forward = [("forward", i, X * 2 ** (i + 1)) for i in range(3)]
    check(watch, forward + [("backward", i, X * 2 ** (2 - i)) for i in (2, 1, 0)])


def test_b11_grad_of_scan_of_remat(watch):
    @jax.checkpoint
    def step(c, _):
        return adapters.inspect(2 * c, "h") ** 2, None

    watch(BOTH)
    jax.jit(jax.grad(lambda x: lax.scan(step, x, length=2)[0].sum()))(X)
    first, second = 2 * X, 8 * X**2
    check(
        watch,
        [
            ("forward", 0, first),
            ("forward", 1, second),
            ("recompute", 1, second),
            ("backward", 1, 2 * second),
            ("recompute", 0, first),
            ("backward", 0, 8 * second * first),
        ],
    )


def test_b11_jvp_of_while_loop_with_a_tap_in_its_condition(watch):
    def f(x):
        going = lambda c: adapters.inspect(c.max(), "test") < 5  # noqa: E731
        return lax.while_loop(going, lambda c: adapters.inspect(2 * c, "h"), x)

    watch(BOTH)
    value, tangent = jax.jit(lambda x: jax.jvp(f, [x], [x]))(X)
    np.testing.assert_array_equal([value, tangent], [4 * X, 4 * X])
    rows = [(row["site"], row["call"], row["max"]) for row in watch.stats()]
    assert rows == [("test", 0, 2), ("h", 0, 4), ("test", 1, 4), ("h", 1, 8), ("test", 2, 8)]


def test_while_loop_alone_and_under_vmap(watch):
    def f(x):
        return lax.while_loop(lambda c: c < 5, lambda c: adapters.inspect(2 * c, "h"), x)

    watch(BOTH)
    assert jax.jit(f)(np.float32(3)) == 6
    np.testing.assert_array_equal(jax.jit(jax.vmap(f))(np.float32([2, 3])), [8, 6])
    check(watch, [("forward", 0, 6), ("forward", 1, [4, 6]), ("forward", 2, [8, 12])])


def branch(flag, x):
    yes, no = (lambda x: adapters.inspect(2 * x, "yes")), (lambda x: adapters.inspect(-x, "no"))
    return lax.cond(flag, yes, no, x)


def test_cond_records_the_branch_taken(watch):
    watch(BOTH)
    jax.jit(jax.grad(lambda x, flag: branch(flag, x).sum()))(X, False)
    assert {row["site"] for row in watch.stats()} == {"no"}
    check(watch, [("forward", 0, -X), ("backward", 0, np.ones(3))])


def test_b12_cond_under_vmap_records_both_branches_for_the_whole_batch(watch):
    watch('[probe.all]\nmatch = "**"\nactions = ["dump"]')
    result = jax.jit(jax.vmap(branch))(X > 0, X)
    np.testing.assert_array_equal(result, np.where(X > 0, 2 * X, -X))
    dumps = {row["site"]: row["value"].tolist() for row in watch.dumps()}
    assert dumps == {"yes": (2 * X).tolist(), "no": (-X).tolist()}


def test_custom_derivatives(watch):
    @jax.custom_vjp
    def clipped(x):
        return adapters.inspect(x, "primal")

    clipped.defvjp(
        lambda x: (clipped(x), None), lambda _, g: (adapters.inspect(jnp.clip(g, 0, 1), "rule"),)
    )
    watch(BOTH)
    jax.jit(jax.grad(lambda x: (clipped(x) * X).sum()))(X)
    assert [(r["site"], r["max"]) for r in watch.stats()] == [("primal", 2), ("rule", 1)]


def test_a_jitted_function_used_twice_gives_two_calls_and_follows_scopes(watch):
    inner = jax.jit(lambda x: adapters.inspect(x + 1, "h"))

    def f(x):
        with adapters.scope("a"):
            x = inner(inner(x))
        with adapters.scope("b"):
            return inner(x)

    watch(BOTH)
    jax.jit(f)(X)
    rows = [(row["site"], row["call"], row["max"]) for row in watch.stats()]
    assert rows == [("a.h", 0, 3), ("a.h", 1, 4), ("b.h", 0, 5)]


def test_an_unused_value_is_still_recorded(watch):
    def f(x):
        adapters.inspect(x * x, "aside")
        return x.sum()

    watch(BOTH)
    jax.jit(jax.grad(f))(X)
    check(watch, [("forward", 0, X * X)])
