"""The tensors `unclipped_grad`, `attention_logits` and `unit_peaks`, against NumPy in float64."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.adapters.jax.test_portable import costly
from tests.reference import assert_attention, assert_statistics

RANDOM = np.random.default_rng(0)
Q, K = 3 * RANDOM.standard_normal((2, 4, 6, 4, 8), np.float32)  # batch, length, heads, width
CAUSAL = np.tri(6, dtype=bool)
SEEN = RANDOM.random((4, 1, 6, 6)) > 0.4
SEEN[1, :, 3] = False  # a query that sees nothing
BIAS = np.where(SEEN, RANDOM.standard_normal((4, 4, 6, 6)), -1e4).astype(np.float32)


def probe(*tensors, actions=("stats", "dump")):
    return f'[probe.p]\nmatch = "**"\ntensors = {list(tensors)}\nactions = {list(actions)}\n'


def product(q, k):
    return np.einsum("bqhd,bkhd->bhqk", np.float64(q), np.float64(k)) / np.sqrt(q.shape[-1])


def by_hand(q, k):
    logits = jnp.einsum("bqhd,bkhd->bhkq", q, k) + BIAS.swapaxes(2, 3) * 8**0.5
    return jax.nn.softmax(jnp.where(CAUSAL.T, logits / 8**0.5, -1e9), axis=2)


def with_custom_derivative(q, k):
    with jax.softmax_custom_jvp(True):
        return nn.dot_product_attention(q, k, k, mask=SEEN)


FORMS = {
    "causal": (lambda q, k: jax.nn.dot_product_attention(q, k, k, is_causal=True), CAUSAL),
    "bias": (lambda q, k: jax.nn.dot_product_attention(q, k, k, bias=BIAS), SEEN),
    "linen": (lambda q, k: nn.dot_product_attention(q, k, k, mask=SEEN), SEEN),
    "custom": (with_custom_derivative, SEEN),
    "nnx": (lambda q, k: nnx.dot_product_attention(q, k, k), True),
    "remat": (jax.checkpoint(lambda q, k: nn.dot_product_attention(q, k, k)), True),
    "by_hand": (by_hand, SEEN & CAUSAL),
}


def test_each_form_of_attention_gives_each_querys_extremes(watch):
    def loss(q):
        total = jax.nn.softmax(q @ K[0, 0].T).var()  # a router's softmax is no attention
        for name, (attend, _) in FORMS.items():
            with jax.named_scope(name):
                total += (attend(q, K) ** 2).sum()
        with jax.named_scope("grouped"):
            return total + jax.nn.dot_product_attention(q, K[:, :, :2], K[:, :, :2]).var()

    watch(probe("attention_logits"))
    jax.jit(instrument(jax.value_and_grad(loss)))(Q)
    *rows, grouped = watch.stats()
    assert [row["site"] for row in rows] == list(FORMS)
    for row, dump in zip(rows, watch.dumps(), strict=False):
        assert_attention(row, dump["value"], product(Q, K), FORMS[row["site"]][1])
    logits = product(Q, K[:, :, [0, 0, 1, 1]])
    assert [grouped["min"], grouped["max"]] == pytest.approx([logits.min(), logits.max()], 1e-5)
    assert watch.probe("p")["note"] is None


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.MultiHeadDotProductAttention(2, use_bias=False, name="attn")(x, mask=CAUSAL)
        return nn.relu(nn.Dense(3, name="up")(x) - jnp.array([0, 100, 0]))


def test_an_edit_turns_all_three_on_in_a_model_that_clips(watch):
    def step(weights):
        (loss, output), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        updates, _ = optax.clip_by_global_norm(1e-3).update(gradients, None)
        return optax.apply_updates(weights, updates), loss, output, gradients

    def loss_of(weights):
        output = model.apply(weights, x)
        return (output**2).mean(), output

    model, x = Block(), Q[:, :, 0]
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda s: RANDOM.standard_normal(s.shape, np.float32) / 4, shapes)
    plain = jax.jit(step)(weights)[1]
    watch()
    probed = jax.jit(instrument(step))
    for number in range(3):
        adapters.step(number)
        _, loss, output, gradients = probed(weights)
        assert loss == plain
        watch.edit(probe("unclipped_grad", "attention_logits", "unit_peaks"))
    assert watch.stats("step = 0") == []
    (row,) = watch.stats("step = 2 AND tensor = 'attention_logits'")
    (dump,) = watch.dumps("step = 2 AND tensor = 'attention_logits'")
    q, k = (np.tensordot(x, weights["params"]["attn"][n]["kernel"], 1) for n in ("query", "key"))
    assert row["site"] == "attn"
    assert_attention(row, dump["value"], product(q, k), CAUSAL)
    (row,) = watch.stats("step = 2 AND tensor = 'unit_peaks' AND site = '<root>'")
    assert (row["shape"], row["zeros"]) == ([3], 1)
    assert_statistics(row, np.abs(output).max((0, 1)))
    (row,) = watch.stats("step = 2 AND tensor = 'unclipped_grad' AND site = 'up' AND path = 'bias'")
    assert_statistics(row, gradients["params"]["up"]["bias"])
    assert row["l2"] > 1e-3


def test_equinox_has_channels_first_and_attention_under_vmap(watch):
    class Model(eqx.Module):
        layers: eqx.nn.Sequential
        attn: eqx.nn.MultiheadAttention

        def __call__(self, x):
            image = self.layers(x)
            return image, self.attn(x, x, x)

    key, x = jax.random.key(0), Q[:, :, 0]
    layers = eqx.nn.Sequential([eqx.nn.Conv1d(6, 5, 1, key=key), eqx.nn.Lambda(jax.nn.relu)])
    model = Model(layers, eqx.nn.MultiheadAttention(2, 8, key=key))
    watch(probe("unit_peaks", "attention_logits"), model)
    image, _ = eqx.filter_jit(lambda model, x: jax.vmap(model)(x))(model, x)
    (dump,) = watch.dumps("site = 'layers.layers.1'")
    np.testing.assert_array_equal(dump["value"], np.abs(image).max((0, 2)))
    q, k = (
        (x @ np.float64(layer.weight).T).reshape(4, 6, 2, 4)
        for layer in (model.attn.query_proj, model.attn.key_proj)
    )
    (row,) = watch.stats("tensor = 'attention_logits'")
    assert row["max"] == pytest.approx(product(q, k).max(), 1e-5)


@pytest.mark.parametrize(
    ("path", "manual"),
    [("native", False), ("portable", False), ("native", True)],
    indirect=["path"],
)
def test_each_device_reduces_its_own_shard_with_no_collective(watch, path, manual):
    def attend(q, k):
        with jax.named_scope("attn"):
            mixed = nn.dot_product_attention(q, k, k, bias=np.where(CAUSAL, 1, -1e4).astype("f4"))
        return adapters.inspect(mixed.reshape(len(q), 6, -1), "mixed")

    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    spec = jax.P("data", None, "model")
    q, k = jax.device_put((Q, K), jax.NamedSharding(mesh, spec))
    function = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec) if manual else attend
    watch(probe("unit_peaks", "attention_logits", actions=["stats"]))
    compiled = jax.jit(instrument(function)).lower(q, k).compile()
    assert set(costly(compiled.as_text())) <= ({" conditional("} if path == "native" else set())
    mixed, sql = (
        np.asarray(compiled(q, k)),
        "SELECT * FROM merged_stats WHERE site = ? AND tensor = ?",
    )
    (row,) = watch.rows(sql, "mixed", "unit_peaks")
    assert (row["complete"], row["shape"]) == (True, [2, 32])
    assert_statistics(row, np.abs(mixed).reshape(2, -1, 32).max(1))
    (row,) = watch.rows(sql, "attn", "attention_logits")
    seen = product(Q, K)[..., CAUSAL]
    assert (row["complete"], row["numel"]) == (True, 4 * 4 * 6 * 2)
    assert [row["min"], row["max"]] == pytest.approx([seen.min(), seen.max()], 1e-5)


def test_layers_of_a_scan_under_explicit_sharding(watch):
    def loss(q):
        def layer(total, scale):
            with jax.named_scope("attn"):
                mixed = nn.dot_product_attention(q * scale, q, q, bias=BIAS[:1, :, :1])
            return total + mixed.sum(), None

        return jax.lax.scan(layer, 0.0, jnp.array([1.0, 2.0]))[0]

    watch(probe("attention_logits", "unit_peaks", actions=["stats"]))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        jax.jit(instrument(jax.value_and_grad(loss)))(jax.device_put(Q, jax.P("data")))
    largest = product(Q, Q)[..., SEEN[0, 0, 0]].max()
    sql = "SELECT max FROM merged_stats WHERE tensor = 'attention_logits' ORDER BY call"
    assert watch.values(sql) == pytest.approx([largest, 2 * largest], 1e-5)


def test_peaks_leave_the_padding_of_an_uneven_shard_out(watch):
    def step(x):
        return adapters.inspect(jax.lax.with_sharding_constraint(x - 100, rows), "x").sum()

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    watch(probe("unit_peaks"))
    jax.jit(instrument(step))(x := np.float32(100) + Q[0, :5, 0])
    expected = [np.abs(x[start : start + 2] - 100).max(0) for start in (0, 2, 4)]
    np.testing.assert_array_equal(watch.dumps("site = 'x'")[0]["value"], expected)


def test_status_says_if_there_is_no_attention(watch):
    watch(probe("unit_peaks", "attention_logits"))
    jax.jit(instrument(jnp.tanh))(Q)
    assert "no attention was found" in watch.probe("p")["note"]
