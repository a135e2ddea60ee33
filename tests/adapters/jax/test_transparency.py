"""JAX's features give the same bits, graphs and output with and without us."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify

# Small dyadic numbers: every result is exact, however XLA fuses around a tap.
X = np.float32([[0.5, -1.0], [2.0, 0.25], [1.0, 0.0], [-0.5, 1.5]])
W = np.float32([[1.0, 2.0], [-0.5, 0.5]])
WEIGHTS = {"params": {"up": {"kernel": W, "bias": W[0]}}}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(2, name="up")(x))


class Nnx(nnx.Module):
    def __init__(self):
        self.weight, self.calls = nnx.Param(jnp.asarray(W)), nnx.Variable(np.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return x @ self.weight[...]


class Eqx(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight


def layer(x):
    with jax.named_scope("layer"):
        return Linen().apply(WEIGHTS, x) * x


def loss(x):
    return layer(x).sum()


def with_vjp(x):
    f = jax.custom_vjp(layer)
    f.defvjp(lambda x: (layer(x), x), lambda x, g: (layer(g) + x,))
    return jax.value_and_grad(lambda x: f(x).sum())(x)


def with_jvp(x):
    f = jax.custom_jvp(layer)
    f.defjvps(lambda t, y, x: t * y)
    return jax.jvp(f, [x], [x])


def mapped(x):
    mesh = jax.sharding.Mesh(jax.devices(), ["a"])
    total = lambda x: lax.psum(loss(x), "a")  # noqa: E731
    return jax.value_and_grad(
        jax.shard_map(total, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
    )(x)


def printing(x):
    jax.debug.print("sum {}", loss(x), ordered=True)
    return layer(x)


TRACED = {
    "jit": jax.jit(layer),
    "grad": jax.value_and_grad(loss),
    "hessian": jax.hessian(loss),
    "vmap": jax.vmap(layer),
    "scan": jax.grad(lambda x: lax.scan(lambda c, row: (c + loss(row), None), 0.0, x)[0]),
    "while": lambda x: lax.while_loop(lambda c: loss(c) < 9, lambda c: 2 * c, x),
    "cond": jax.grad(lambda x: lax.cond(x[0, 0] > 0, loss, jnp.sum, x)),
    "remat": jax.grad(jax.checkpoint(loss)),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "linear_transpose": lambda x: jax.linear_transpose(Eqx(W), x)(x),
    "shard_map": mapped,
    "debug.print": printing,
    "random keys": lambda x: (layer(x), jax.random.split(jax.random.key(0))),
}
"""Functions of `X`, to be jitted."""


def donation():
    x = jnp.array(X)
    return jax.jit(layer, donate_argnums=0)(x), x.is_deleted()


def mutable_array():
    def add(total, x):
        total[...] += layer(x)
        return x

    total = jax.new_ref(jnp.array(X))
    return jax.jit(add)(total, X), total[...]


def ahead_of_time():
    lowered = jax.jit(lambda x, unused: {"y": layer(x)}).lower(X, W)
    compiled = lowered.compile()
    print(lowered.in_avals, lowered.out_info, compiled.in_avals, compiled.out_info)
    print(compiled.input_formats, compiled.output_formats)
    print(jax.jit(layer).lower(X).in_avals)
    return compiled(X, W), compiled(2 * X, W)


def export():
    exported = jax.export.export(jax.jit(layer))(X)
    print(operations(exported.mlir_module()), exported.in_avals, exported.out_avals)
    return exported.call(X), jax.grad(lambda x: exported.call(x).sum())(X)


def shapes_and_jaxprs():
    step = jax.jit(loss)
    print(jax.eval_shape(jax.grad(loss), X), jax.make_jaxpr(step)(X), jax.make_jaxpr(loss)(X))
    return step(X)


def nnx_state():
    model = Nnx()
    grads = nnx.jit(nnx.grad(lambda model, x: model(x).sum()))(model, X)
    return grads, nnx.state(model)


def checked():
    error, y = jax.jit(checkify.checkify(lambda x: jnp.log(layer(x)), checkify.nan_checks))(X)
    print(error.get())
    return y


def wrong_shape():
    with pytest.raises(TypeError) as error:
        jax.jit(lambda x: layer(x) @ x)(X)
    print(error.value)
    return jax.jit(layer)(X)


PROGRAMS = {name: lambda f=f: jax.jit(f)(X) for name, f in TRACED.items()} | {
    "donation": donation,
    "mutable array": mutable_array,
    "lower and compile": ahead_of_time,
    "export": export,
    "eval_shape and make_jaxpr": shapes_and_jaxprs,
    "linen": lambda: jax.jit(jax.grad(lambda w: Linen().apply(w, X).sum()))(WEIGHTS),
    "nnx": nnx_state,
    "equinox": lambda: eqx.filter_jit(eqx.filter_grad(lambda m: m(X).sum()))(Eqx(jnp.array(W))),
    "checkify": checked,
    "an error": wrong_shape,
}


def operations(text):
    return re.findall(
        r"(?<!!)stablehlo\.\w+.*? : .*?(?= loc|\n)", re.sub(r"%[\w#]+|@\w+", "", text)
    )


def bits(array):
    kind = jax.typeof(array), getattr(array, "sharding", None), getattr(array, "committed", None)
    is_key = jnp.issubdtype(kind[0].dtype, jax.dtypes.prng_key)
    return *kind, np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_output_are_the_same(watch, monkeypatch, capfd, name):
    def outcome():
        leaves, tree = jax.tree.flatten(PROGRAMS[name]())
        jax.effects_barrier()
        return str(tree), [bits(leaf) for leaf in leaves], capfd.readouterr()

    expected = outcome()
    # The paths differ in how a program is launched; test_transforms.py has both under transforms.
    for portable in "01" if name not in TRACED or name in ("shard_map", "debug.print") else "0":
        monkeypatch.setenv("DEBUG_AGENT_PORTABLE", portable)
        watch('[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]', Linen())
        assert outcome() == expected
        assert name == "export" or watch.probe("all")["fired"]


def test_graphs_are_the_same_where_no_tap_is_asked_for(watch):
    def texts():
        return {name: jax.jit(f).lower(X).as_text() for name, f in TRACED.items()}

    expected = texts()
    watch()
    assert texts() == expected
    # An instrumented program gains an unused argument, by which its launches are counted.
    watch("[compile]\narm = []", Linen())
    for name, text in texts().items():
        assert operations(text) == operations(expected[name]), name
