"""Fails when a private JAX API that the adapter relies on has moved."""

import inspect

import jax
import numpy as np
import pytest
from flax.core import axes_scan
from jax.interpreters import partial_eval

from debug_agent import adapters
from debug_agent.adapters.jax import compat, jaxprs


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (compat.TRACE, "fun ji ctx_mesh dbg avals args kwargs"),
        (
            compat.LOWER,
            "closed_jaxpr api_name fun_name in_shardings out_shardings in_layouts out_layouts "
            "donated_invars keep_unused",
        ),
    ],
)
def test_the_wrapped_functions_take_what_we_pass(place, names):
    parameters = list(inspect.signature(getattr(*place)).parameters)
    assert parameters[: len(names.split())] == names.split()


def test_linens_scan_finds_no_use_of_its_inputs_in_a_tap(watch):
    watch('[probe.p]\nmatch = "x"')
    traced = jax.make_jaxpr(lambda x: (jax.jit(lambda x: adapters.inspect(x, "x"))(x), ())[1])(1.0)
    assert partial_eval.dce_jaxpr(traced.jaxpr, [])[1] == [True]
    assert axes_scan.pe.dce_jaxpr(traced.jaxpr, [])[1] == [False]


def test_detach_puts_the_wrapped_functions_back(watch):
    before = getattr(*compat.TRACE), getattr(*compat.LOWER)
    watch()
    assert getattr(*compat.LOWER) is not before[1]
    adapters.detach()
    assert (getattr(*compat.TRACE), getattr(*compat.LOWER)) == before


@pytest.mark.parametrize(
    ("wrap", "count"),
    [
        (jax.jit, 1),
        (jax.checkpoint, 1),
        (lambda f: lambda x: jax.lax.fori_loop(0, 2, lambda _, x: f(x), x), 1),
        (lambda f: lambda x: jax.lax.while_loop(lambda x: x < 1, f, x), 2),
        (lambda f: lambda x: jax.lax.cond(x < 1, f, f, x), 2),
        (lambda _: jax.nn.relu, 1),
    ],
)
def test_we_find_the_bodies_of_higher_order_primitives(wrap, count):
    eqn = jax.make_jaxpr(wrap(jax.lax.sin))(np.float32(0)).eqns[-1]
    assert len(jaxprs.bodies(eqn)) == count


def test_the_state_of_tracing_and_of_the_distributed_runtime():
    states = []
    look = lambda x: states.append((compat.is_eager(), compat.is_staging())) or x  # noqa: E731
    for function in (look, jax.grad(look), jax.jit(look)):
        function(1.0)
    assert states == [(True, False), (False, False), (False, True)]
    assert compat.process() is None
