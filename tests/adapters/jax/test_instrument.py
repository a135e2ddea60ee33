"""Modules, named scopes and ops as sites."""

import inspect
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.reference import assert_statistics

OUTPUTS = '[probe.all]\nmatch = "**"'
BOTH = OUTPUTS + '\ntensors = ["output", "grad"]'
X = np.float32([[0.5, -1.0], [2.0, 0.25]])
W = np.float32([[1.0, 2.0], [-0.5, 0.5]])


def line(function, below=0):
    return f"{__file__}:{inspect.unwrap(function).__code__.co_firstlineno + below}"


def order(watch, where="tensor = 'output'"):
    return [row["site"] for row in watch.stats(where)]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return self.squash(nn.Dense(2, name="up")(x)), None

    def squash(self, x):
        with jax.named_scope("act"):
            return jnp.tanh(x)


class Linen(nn.Module):
    def setup(self):
        self.first = nn.remat(Block)()
        self.stack = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )()

    def __call__(self, x):
        return self.stack(self.first(x)[0], None)[0]


def linen_weights():
    stacked = {"kernel": np.stack([W, 2 * W]), "bias": np.zeros((2, 2), np.float32)}
    first = {"kernel": W, "bias": np.zeros(2, np.float32)}
    return {"params": {"first": {"up": first}, "stack": {"up": stacked}}}


def test_linen_modules_and_scopes_through_remat_and_scan(watch, path):
    loss = jax.value_and_grad(lambda weights: (Linen().apply(weights, X) * W).sum())
    expected = jax.jit(loss)(linen_weights())
    watch(BOTH)
    result = jax.jit(instrument(loss))(linen_weights())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), result, expected)
    block = lambda name: [f"{name}.up", f"{name}.act", name]  # noqa: E731
    assert order(watch, "phase = 'forward'") == [*block("first"), *2 * block("stack"), "<root>"]
    # Newer JAX makes tanh's derivative within the block, so nothing needs the block's output again.
    again = ["first.up", "first"] if jax.__version_info__ < (0, 11) else ["first.up"]
    assert order(watch, "phase = 'recompute'") == again
    rows = {(r["site"], r["phase"], r["call"]): r for r in watch.stats()}
    last = np.tanh(np.tanh(np.tanh(X @ W) @ W) @ (2 * W))
    for key, array in {
        ("<root>", "forward", 0): last,
        ("stack.act", "forward", 1): last,
        ("stack.act", "backward", 1): W,
        ("stack.up", "backward", 1): W * (1 - last**2),
    }.items():
        assert rows[key]["l2"] == pytest.approx(np.linalg.norm(array), rel=1e-4)
    sites = {row["site"]: (row["type"], row["source"]) for row in watch.rows("FROM sites")}
    assert set(sites) == {*block("first"), *block("stack"), "<root>"}
    assert sites["<root>"] == ("Linen", line(Linen.__call__))
    assert sites["first.act"] == ("scope", line(Block.squash, 2))
    assert sites["first.up"][0] == "Dense"


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(2, 2, kernel_init=lambda *_: jnp.asarray(W), rngs=rngs)
        self.calls = nnx.Variable(np.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return nnx.remat(lambda layer, x: layer(x))(self.up, x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([NnxBlock(rngs), NnxBlock(rngs)])

    def loss(self, x):
        for block in self.blocks:
            x = block(x)
        return (x * x).sum()


def test_nnx_paths_come_from_the_module_tree(watch):
    model = Nnx(nnx.Rngs(0))
    call = NnxBlock.__call__
    watch(BOTH)
    nnx.jit(instrument(nnx.value_and_grad(lambda model, x: model.loss(x))))(model, X)
    names = ["blocks.0.up", "blocks.0", "blocks.1.up", "blocks.1", "<root>"]
    assert order(watch, "phase = 'forward'") == names
    assert_statistics(watch.stats("site = 'blocks.0.up' AND phase = 'forward'")[0], X @ W)
    assert_statistics(watch.stats("site = 'blocks.1' AND tensor = 'grad'")[0], 2 * X @ W @ W)
    assert model.blocks[1].calls[...] == 1
    adapters.detach()
    assert NnxBlock.__call__ is call


class EqxBlock(eqx.Module):
    up: eqx.nn.Linear

    def __call__(self, x):
        # The second block reuses the first one's trace, and must not inherit its name.
        return {"z": x, "a": apply(self.up, x)}


class Eqx(eqx.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            both = block(x)
            assert list(both) == ["z", "a"]
            x = both["a"]
        return x


apply = jax.jit(lambda layer, x: layer(x))


def test_equinox_paths_survive_a_shared_trace(watch):
    layer = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    model = Eqx([EqxBlock(eqx.tree_at(lambda m: m.weight, layer, W.T)) for _ in range(2)])
    watch(OUTPUTS + '\ntensors = ["input", "output"]')
    instrument(eqx.filter_jit(lambda model, x: jax.vmap(model)(x)))(model, X)
    rows = {(r["site"], r["tensor"], r["path"]): r for r in watch.stats()}
    assert {key[0] for key in rows} == {
        "<root>",
        *(f"blocks.{i}{s}" for i in "01" for s in ("", ".up")),
    }
    assert_statistics(rows["blocks.1.up", "input", ""], X @ W)
    assert_statistics(rows["blocks.1", "output", "a"], X @ W @ W)


def test_attaching_a_model_instruments_it_under_its_name(watch):
    watch(OUTPUTS, {"teacher": Block()})
    jax.jit(Block().apply)({"params": linen_weights()["params"]["first"]}, X)
    assert order(watch) == ["teacher.up", "teacher.act", "teacher"]


def test_modules_outside_jit(watch):
    watch(BOTH)
    weights = {"params": linen_weights()["params"]["first"]}
    instrument(jax.grad(lambda weights: Block().apply(weights, X)[0].sum()))(weights)
    assert order(watch, "true") == ["up", "<root>", "<root>", "up"]
    assert watch.stats()[-1]["mean"] == pytest.approx((1 - np.tanh(X @ W) ** 2).mean(), rel=1e-4)


@jax.custom_jvp
def softsign(x):
    with jax.named_scope("inner/ratio"):
        return x / (1 + jnp.abs(x))


softsign.defjvps(lambda tangent, _, x: tangent / (1 + jnp.abs(x)) ** 2)


def plain(w, x):
    with jax.named_scope("mix"):
        h = jnp.einsum("ij,jk->ik", x, w)
        h = jnp.where(h > 0, h, 0.5 * h)
    with jax.named_scope("residual"):
        h = h + jax.jit(softsign)(h)
    return (h * x).sum()


def test_named_scopes_with_their_gradients(watch):
    watch(BOTH)
    jax.jit(instrument(jax.value_and_grad(plain)))(W, X)
    rows = {(r["site"], r["tensor"], r["path"]): r for r in watch.stats()}
    h = np.where(X @ W > 0, X @ W, 0.5 * X @ W)
    for key, array in {
        ("mix", "output", ""): h,
        ("residual", "output", ""): h + h / (1 + abs(h)),
        ("residual", "grad", ""): X,
        ("mix", "grad", ""): X * (1 + 1 / (1 + abs(h)) ** 2),
        ("residual.inner.ratio", "output", ""): h / (1 + abs(h)),
    }.items():
        assert rows.pop(key)["l2"] == pytest.approx(np.linalg.norm(array), rel=1e-5)
    assert set(rows) == {("<root>", "output", "0"), ("<root>", "output", "1")}


def test_op_and_source_selectors_reach_single_primitives(watch):
    where = line(plain, 3)
    watch(f"""
        [probe.products]
        match = "mix"
        op = "dot_general"
        [probe.line]
        source = "{Path(where).name}"
    """)
    jax.jit(instrument(plain))(W, X)
    assert order(watch) == ["mix:dot_general#0", "mix:gt#0", "mix:mul#0", "mix:select_n#0"]
    assert_statistics(watch.stats()[0], X @ W)
    assert watch.values(
        "SELECT source FROM sites WHERE type = 'select_n' AND site LIKE 'mix%'"
    ) == [where]


def test_armed_sites_switch_on_without_a_recompile(watch, compilations, path):
    watch()
    step = jax.jit(instrument(jax.value_and_grad(plain)))
    step(W, X)
    watch.edit(BOTH)
    step(W, X)
    assert compilations == ["jit(plain)"]
    assert {(row["step"], row["tensor"]) for row in watch.stats()} == {(1, "output"), (1, "grad")}


@pytest.mark.parametrize(
    ("before", "probe"),
    [("[compile]\narm = []", ""), ("", 'op = "mul"'), ("", 'tensors = ["input"]')],
)
def test_an_unarmed_site_costs_one_recompile_and_status_says_so(watch, compilations, before, probe):
    watch(before)
    step = jax.jit(instrument(plain))
    step(W, X)
    watch.edit(f'{before}\n[probe.late]\nmatch = "mix"\n{probe}')
    for _ in range(3):
        adapters.step()
        step(W, X)
    assert len(compilations) == 2
    assert {row["step"] for row in watch.stats()} == {1, 2, 3}
    assert "late needed taps that plain lacked" in watch.status()["frameworks"]["jax"]


def test_a_module_has_a_span(watch, path):
    watch(OUTPUTS + '\nactions = ["trace"]')
    jax.jit(instrument(Block().apply))({"params": linen_weights()["params"]["first"]}, X)
    spans = {
        s: (a, a + d) for s, a, d in watch.values("SELECT site, start_ns, duration_ns FROM spans")
    }
    times = [spans["<root>"][0], *spans["up"], *spans["act"], spans["<root>"][1]]
    assert times == sorted(times)
    assert times[0] < times[-1]


def test_names_reach_the_hlo_and_the_profile(watch, tmp_path):
    def forward(model, x):
        with adapters.scope("teacher_pass"):
            return model.loss(x)

    model = Nnx(nnx.Rngs(0))
    watch(OUTPUTS + '\nactions = ["name"]')
    step = nnx.jit(instrument(forward))
    assert "teacher_pass/Nnx/blocks.1/" in step.lower(model, X).compile().as_text()
    with jax.profiler.trace(tmp_path):
        step(model, X).block_until_ready()
    (profile,) = tmp_path.rglob("*.xplane.pb")
    assert b"teacher_pass/Nnx/blocks.1/" in profile.read_bytes()
    assert watch.probe("all")["fired"] > 0


def test_instrument_keeps_a_functions_interface(watch):
    def scale(x, factor):
        return x * int(factor)

    scaled = jax.jit(instrument(instrument(scale)), static_argnames="factor", donate_argnums=0)
    np.testing.assert_array_equal(scaled(X, "2"), 2 * X)
    watch(OUTPUTS)
    x = jax.device_put(X).copy()
    np.testing.assert_array_equal(scaled(x, "2"), 2 * X)
    assert x.is_deleted()
    assert order(watch) == ["<root>"]
    with pytest.raises(TypeError, match="instrument takes a function, not a int"):
        instrument(3)
