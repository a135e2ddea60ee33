import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from debug_agent import adapters
from debug_agent.adapters.jax import instrument

EXPLAIN = "[explain]\ncompilations = true"
X = np.ones(4, np.float32)


def scale(x, factor, mode="a"):
    return x * factor


def events(watch):
    return watch.rows("FROM events WHERE kind = 'compilation' ORDER BY seq")


def test_a9_a_python_float_then_an_array(watch, capsys):
    watch(EXPLAIN)
    step = jax.jit(instrument(scale))
    step(X, 0.5)
    step(X, np.array(0.5, np.float32))
    here = f"{__file__}:{sys._getframe().f_lineno - 1} in "
    first, second = events(watch)
    assert (first["cause"], second["cause"]) == ("first call", "weak type")
    assert second["message"].splitlines() == [
        f"traced and compiled scale at {__file__}:{scale.__code__.co_firstlineno}",
        "weak type of factor: weakly typed (a Python scalar) -> an array",
    ]
    assert second["frames"].startswith(here)
    assert second["duration_ns"] > 0
    assert "weak type of factor" in capsys.readouterr().out


def test_each_compilation_names_what_changed(watch, compilations):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    whole, split = (jax.device_put(X, jax.NamedSharding(mesh, s)) for s in (jax.P(), jax.P("a")))
    watch(EXPLAIN)
    step = jax.jit(scale, static_argnames="mode")
    for x, mode in [(X, "a"), (X[:2], "a"), (X.astype(np.int32), "a"), (X, "b"), (X, "a")]:
        step(x, 2.0, mode)
    step(whole, 2.0, "a"), step(split, 2.0, "a")
    found = events(watch)
    assert len(found) == len(compilations) == 6
    assert [event["message"].splitlines()[1] for event in found[1:4]] == [
        "shape of x: (4,) -> (2,)",
        "dtype of x: float32 -> int32",
        "static argument of mode: 'a' -> 'b'",
    ]
    assert [event["cause"] for event in found[4:]] == ["sharding", "sharding"]
    assert "P('a'" in found[5]["message"]


def test_a_new_function_object_and_a_trace_alone(watch):
    watch(EXPLAIN)
    functions = [jax.jit(lambda x: x + 1) for _ in range(2)]
    for function in functions:
        function(X)
    functions[1].eval_shape(X[:1])
    found = [(event["cause"], event["message"].split(" <")[0]) for event in events(watch)]
    assert found[1:] == [("new function", "traced and compiled"), ("shape", "traced")]


def test_an_edit_mid_run_still_knows_the_earlier_calls(watch):
    watch()
    step = jax.jit(instrument(scale))
    step(X, 2.0)
    watch.edit(EXPLAIN)
    step(X, 2.0)
    step(X[:1], 2.0)
    assert [event["cause"] for event in events(watch)] == ["shape"]


def test_a_healthy_flax_start_explains_only_the_programs_own_function(watch, capsys):
    watch(EXPLAIN)
    model = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(1)])
    weights = model.init(jax.random.key(0), X)
    optax.adam(0.1).init(weights)
    step = jax.jit(instrument(jax.grad(lambda w: model.apply(w, X).sum())))
    for _ in range(3):
        step(weights)
    (event,) = events(watch)
    assert (event["cause"], event["frames"].split(":")[0]) == ("first call", __file__)
    assert capsys.readouterr().out.count("compilation: ") == 1


def test_operations_outside_jit_are_explained_once_for_the_users_line(watch, capsys):
    watch(EXPLAIN)
    for size in range(1, 5):
        jnp.tanh(jnp.ones(size))
        adapters.step()
    here = f"{__file__}:{sys._getframe().f_lineno - 2} in "
    found = events(watch)
    assert {(e["cause"], e["frames"].startswith(here)) for e in found} == {("outside jit", True)}
    assert sum(event["count"] for event in found) >= 3
    assert capsys.readouterr().out.count("compilation: ") == 1
