"""Weights, gradients, updates, optimizer state, buffers, the loss and the mode."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from tests.adapters.jax.models import LAYERS, Gated, Normed, Stack, X, descent, weights_of
from tests.adapters.jax.test_portable import costly, sharded

KINDS = '["weight", "weight_grad", "update", "optimizer_state", "buffer"]'
EVERYTHING = f'[probe.p]\nmatch = "**"\ntensors = {KINDS}\n'
LOSS_RULE = '[rule.r]\nwhen = "spike"\nnote = "loss"\n'


def means(watch, tensor, step=0):
    rows = watch.stats(f"tensor = '{tensor}' AND step = {step}")
    found = {(row["site"], row["path"], row["call"]): row["mean"] for row in rows}
    assert len(found) == len(rows)
    return found


def close_to(arrays):
    return pytest.approx({key: float(np.mean(x)) for key, x in arrays.items()}, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("path", "axis"), [("native", 0), ("portable", 1)], indirect=["path"])
def test_a_scan_gives_each_layers_tensors_under_a_donating_optimizer_by_hand(watch, path, axis):
    def step(average, momentum, weights):
        gradients = jax.grad(lambda w: (model.apply(w, X) ** 2).mean())(weights)
        momentum = jax.tree.map(lambda m, g, w: 0.9 * m + g + w / 8, momentum, gradients, weights)
        weights = jax.tree.map(lambda w, m: w - 0.1 * m, weights, momentum)
        average = jax.tree.map(lambda a, w: 0.5 * a + 0.5 * w, average, weights)
        return average, momentum, weights

    def by_layer(tree, suffix=""):
        head, layers = tree["params"]["head"], tree["params"]["layers"]
        stacked = {("layers.mix", name): x for name, x in layers["mix"].items()}
        stacked["layers", "gain"] = layers["gain"]
        return {("head", name + suffix, 0): x for name, x in head.items()} | {
            (site, name + suffix, i): np.take(x, i, axis)
            for (site, name), x in stacked.items()
            for i in range(LAYERS)
        }

    old = weights_of(model := Stack(axis))
    watch(EVERYTHING)
    given = [jax.tree.map(jnp.array, old) for _ in range(3)]
    _, momentum, new = jax.device_get(jax.jit(instrument(step), donate_argnums=(0, 1, 2))(*given))
    gradients = jax.tree.map(lambda m, w: m - 0.9 * w - w / 8, momentum, old)
    assert means(watch, "weight") == close_to(by_layer(old))
    assert means(watch, "weight_grad") == close_to(by_layer(gradients))
    assert means(watch, "update") == close_to(by_layer(jax.tree.map(np.subtract, new, old)))
    assert means(watch, "optimizer_state") == close_to(by_layer(momentum, ".momentum"))


def test_nnx_has_weights_adams_moments_and_batch_statistics(watch):
    @nnx.jit
    def step(model, optimizer):
        gradients = nnx.grad(lambda model: (model(X) ** 3).mean())(model)
        optimizer.update(model, gradients)
        return gradients

    watch(EVERYTHING, model := Normed())
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    step(model, optimizer)
    kernel, running = np.array(model.up.kernel[...]), np.array(model.norm.mean[...])
    gradient = step(model, optimizer).up.kernel[...]
    found = {kind: means(watch, kind, 1) for kind in ("weight", "weight_grad", "update")}
    assert {kind: rows["up", "kernel", 0] for kind, rows in found.items()} == close_to(
        {"weight": kernel, "weight_grad": gradient, "update": model.up.kernel[...] - kernel}
    )
    assert len(found["weight"]) == 4
    assert means(watch, "buffer", 1)["norm", "mean", 0] == pytest.approx(running.mean(), abs=1e-7)
    second = optimizer.opt_state[0].nu["up"]["kernel"][...]
    assert means(watch, "optimizer_state", 1)["up", "kernel.1", 0] == pytest.approx(second.mean())
    assert not watch.probe("p")["note"]


def test_a_probe_gets_equinox_weights_at_the_innermost_of_its_sites(watch):
    def loss(model):
        return jax.vmap(model)(X).sum()

    model = Gated()
    expected = eqx.filter_grad(loss)(model)
    watch('[probe.p]\nmatch = ["<root>", "parts.1"]\ntensors = ["weight_grad"]', model)
    eqx.filter_jit(lambda model: eqx.filter_grad(loss)(model))(model)
    assert means(watch, "weight_grad") == close_to(
        {
            ("<root>", "table.weight", 0): expected.table.weight,
            ("<root>", "parts.0.weight", 0): expected.parts[0].weight,
            ("<root>", "parts.0.bias", 0): expected.parts[0].bias,
            ("parts.1", "weight", 0): expected.parts[1].weight,
            ("parts.1", "bias", 0): expected.parts[1].bias,
        }
    )


def test_pmap_has_updates_by_layer_and_the_mean_of_its_losses(watch):
    def step(weights, x):
        loss, gradients = jax.value_and_grad(lambda w: model.apply(w, x).mean())(weights)
        return jax.tree.map(jnp.subtract, weights, jax.lax.pmean(gradients, "i")), loss

    old = jax.tree.map(lambda w: np.stack([w] * 4), weights_of(model := Stack()))
    watch(LOSS_RULE + '[probe.p]\nmatch = "layers"\ntensors = ["update"]', model)
    new, losses = jax.pmap(step, "i")(old, X[:, None])
    change = np.asarray(new["params"]["layers"]["gain"]) - old["params"]["layers"]["gain"]
    found = watch.values("SELECT mean FROM merged_stats WHERE path = 'gain' ORDER BY call")
    assert found == pytest.approx(change.mean((0, 2)), abs=1e-6)
    assert watch.values("SELECT number FROM notes") == pytest.approx([float(losses.mean())])


def test_a_rule_judges_the_new_weights_of_a_program_without_modules(watch):
    watch('[rule.r]\nwhen = "threshold"\ntensors = ["weight"]\nstat = "max"\nabove = 1.5')
    step, weights = descent(lambda w: -4 * w["slope"].sum()), {"slope": np.ones(2, "f")}
    for _ in range(3):
        weights, _ = step(weights)
    sql = "SELECT step, site, details->>'path', details->>'phase' FROM events WHERE kind = 'rule'"
    assert watch.values(sql) == [(1, "<root>", "weights.slope", "backward")]


def test_status_says_why_weights_were_not_found(watch):
    weights = weights_of(model := Stack())
    watch(
        '[probe.w]\nmatch = "head"\ntensors = ["weight"]\n'
        '[probe.g]\nmatch = "head"\ntensors = ["weight_grad"]\n'
        '[rule.drift]\nwhen = "rank_drift"\nknown_replicas = true'
    )
    jax.jit(instrument(lambda x: model.apply(weights, x)))(X)
    assert "only seen as arguments" in watch.probe("w")["note"]
    assert "needs jax.grad" in watch.probe("g")["note"]
    assert watch.status()["rules"][0]["note"].startswith("not for this")


def test_each_loss_is_noted_in_its_step_and_evaluation_is_told_apart(watch, path):
    def step(a, b):
        def penalised(a):  # the inner derivative is part of the loss, not a loss
            return jax.grad(lambda x: (a * x**2).sum())(X).var()

        first, for_a = jax.value_and_grad(penalised)(a)
        second, for_b = jax.value_and_grad(lambda b: (b * b).sum())(b)
        return a - for_a / 8, b - for_b / 8, (first, second)

    watch(LOSS_RULE + '[probe.p]\nmatch = "<root>"')
    train, evaluate = jax.jit(instrument(step)), jax.jit(instrument(lambda a: a + 1))
    a, b, expected = X, X, []
    for number in range(3):
        a, b, losses = train(a, b)
        evaluate(a[0])
        expected += [(number, "loss", losses[0]), (number, "loss.1", losses[1])]
    notes = watch.values("SELECT step, key, number FROM notes ORDER BY step, key")
    assert notes == [(number, key, float(loss)) for number, key, loss in expected]
    modes = [(row["mode"], row["shape"]) for row in watch.stats("step = 1")]
    assert modes == [("train", [4, 4])] * 2 + [("train", [])] * 2 + [("eval", [4])]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_an_infinite_loss_keeps_its_sign(watch, path, dtype):
    def step(w, offsets):
        return jax.vmap(lambda offset: jax.value_and_grad(lambda w: w + offset)(w))(offsets)

    watch(LOSS_RULE)
    train, inf = jax.jit(instrument(step)), np.inf
    batches = [(-inf, -inf), (-inf, 1), (inf, 1), (inf, -inf), (-inf, np.nan), (-65504, -3)]
    losses = [train(jnp.zeros((), dtype), jnp.array(batch, dtype))[0] for batch in batches]
    with np.errstate(invalid="ignore"):
        expected = np.array(losses, np.float64).mean(1)
    np.testing.assert_allclose(watch.values("SELECT number FROM notes ORDER BY step"), expected)


def test_the_users_own_loss_wins(watch):
    watch(LOSS_RULE)
    step = descent(lambda w: (w * w).sum())
    for number in range(3):
        step(X)
        adapters.note(loss=number)
    assert watch.values("SELECT number FROM notes ORDER BY step") == [0, 1, 2]


def test_a_spike_of_the_loss_dumps_the_batch(watch):
    watch(LOSS_RULE + 'then = ["dump"]')
    step, weights = descent(lambda w, x: (x**2).mean() + (w**2).mean() / 100), X
    batches = [(X + np.sin(n) / 10) * (50 if n == 40 else 1) for n in range(43)]
    for batch in batches:
        weights, _ = step(weights, jnp.float32(batch))
    (dump,) = watch.dumps()
    assert (dump["step"], dump["tensor"]) == (40, "input")
    np.testing.assert_array_equal(dump["value"], np.float32(batches[40]))


def test_a_rule_on_every_tensor_adds_nothing_costly_to_a_sharded_program(watch, monkeypatch):
    def compiled():
        def step(weights, x):
            gradients = jax.grad(lambda w: (model.apply(w, x) ** 2).mean())(weights)
            return jax.tree.map(lambda w, g: w - g / 8, weights, gradients)

        shardings = jax.tree.map(lambda w: w.sharding, weights)
        lowered = jax.jit(instrument(step), out_shardings=shardings).lower(weights, sharded(X, "a"))
        return lowered.compile().as_text()

    def split(w):
        return sharded(w, *[None] * (w.ndim - 1), "a" if w.shape[-1] == 4 else None)

    monkeypatch.setenv("DEBUG_AGENT_PORTABLE", "1")
    weights = jax.tree.map(split, weights_of(model := Stack()))
    plain = compiled()
    watch('[rule.r]\nwhen = "nonfinite"\nthen = ["replay"]')
    assert "is-finite" in (text := compiled())
    assert costly(text) == costly(plain)
