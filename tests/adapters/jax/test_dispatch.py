"""StepCounter, gates and fallbacks, as launches come and go."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.jax import compat, instrument
from debug_agent.adapters.jax.lower import backend, emit
from debug_agent.adapters.jax.native import _handler

STATS = '[probe.all]\nmatch = "**"'
X = np.array([0.5, -1.0, 2.0], np.float32)


def bump(x):
    return adapters.inspect(x + 1, "h")


def steps(watch):
    return [(row["step"], row["max"]) for row in watch.stats()]


def test_results_go_to_the_step_that_dispatched_them(watch):
    """Python runs five steps ahead of the device, behind a launch that is made long enough."""
    slow = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: jnp.sin(x @ x), x).sum())
    watch(STATS + "\nevery = 2")
    step, zeros = jax.jit(bump), jnp.zeros((256, 256))
    step(slow(zeros, 1)).block_until_ready()
    for attempt in range(1, 8):
        x = slow(zeros, 50 * 3**attempt)
        for number in range(5):
            adapters.step(10 * attempt + number)
            x = step(x)
        adapters.step(10 * attempt + 5)  # shuts the gate
        if ahead := not x.is_ready():
            break
    assert ahead
    assert steps(watch)[-3:] == [(10 * attempt + n, n + 1) for n in (0, 2, 4)]


def test_limit_counts_the_steps_that_were_dispatched(watch):
    watch(STATS + "\nevery = 3\nlimit = 3")
    step, x = jax.jit(bump), np.float32(0)
    for _ in range(12):
        x = step(x)
        adapters.step()
        adapters.flush()
    assert steps(watch) == [(0, 1), (3, 4), (6, 7)]


def test_the_training_function_counts_steps(watch):
    init = jax.jit(instrument(lambda: jnp.float32(0)))
    train = jax.jit(instrument(jax.grad(lambda x: bump(x) ** 2 / 2)))
    evaluate = jax.jit(instrument(lambda x: -x))
    watch('[probe.h]\nmatch = "h"')
    x = init()
    for _ in range(3):
        x = train(x)
        evaluate(x), evaluate(x)
    assert steps(watch) == [(0, 1), (1, 2), (2, 3)]
    assert watch.status()["step_source"] == "model"


def test_step_source_names_a_jitted_function(watch):
    @jax.jit
    def load():
        return 0.0

    watch(STATS + '\n[step]\nsource = "load"')
    step = jax.jit(bump)
    for _ in range(2):
        step(step(load()))
    assert steps(watch) == [(0, 1), (0, 2), (1, 1), (1, 2)]


def test_b14_taps_that_are_off_keep_the_fast_dispatch_path(watch, monkeypatch, path):
    watch()
    step = jax.jit(bump)
    x = step(jnp.int32(0))
    slow_calls = []
    pjit = compat.TRACE[0]
    run = pjit._run_python_pjit
    monkeypatch.setattr(pjit, "_run_python_pjit", lambda *a: slow_calls.append(1) or run(*a))
    count = 100_000 if path == "native" else 100
    for _ in range(count):
        x = step(x)
    assert (int(x), slow_calls, watch.stats()) == (count + 1, [], [])
    jax.jit(lambda x: x)(x)
    assert slow_calls


def test_a_function_compiled_before_attach_is_probed_and_outlives_detach(watch):
    step = jax.jit(bump)
    step(X)
    watch(STATS)
    step(X)
    assert steps(watch) == [(0, 3)]
    adapters.detach()
    np.testing.assert_array_equal(step(X), X + 1)


def test_ahead_of_time_compilation_and_export(watch):
    watch(STATS)
    compiled = jax.jit(bump).lower(X).compile()
    assert len(compiled.input_shardings[0]) == 1
    compiled(compiled(X))
    exported = jax.export.export(jax.jit(bump))(X)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(X), X + 1)
    assert steps(watch) == [(0, 3), (0, 4)]


def test_strict_settings_and_mutable_arrays(watch, path):
    def add(total, x):
        total[...] += bump(x)

    watch(STATS)
    total, x = jax.new_ref(jnp.zeros(3)), jax.device_put(X)
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"):
        step = jax.jit(add)
        step(total, x), step(total, x)
        with jax.disable_jit():
            adapters.inspect(x, "eager")
    np.testing.assert_array_equal(total[...], 2 * (X + 1))
    assert steps(watch) == [(0, 3), (0, 3), (0, 2)]


def test_a_note_survives_donation(watch):
    watch()
    loss = jnp.float32(1) + 1
    adapters.note(loss=loss)
    jax.jit(lambda x: x + 1, donate_argnums=0)(loss)
    assert watch.values("SELECT key, number FROM notes") == [("loss", 2)]


def test_a_failed_launch_does_not_hold_up_later_ones(watch):
    watch(STATS)
    step = jax.jit(bump)
    gone = step(jnp.float32(0)) + 0
    gone.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(gone)
    step(jnp.float32(5))
    assert steps(watch) == [(0, 1), (0, 6)]
    assert "did not finish" in watch.probe("all")["note"]


@pytest.mark.parametrize("fault", ["missing", "unfit"])
def test_without_a_fitting_handler_the_portable_path_is_taken(watch, monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setitem(sys.modules, backend.HANDLER, None)
    else:
        monkeypatch.setattr(_handler, "RECORD", "no capsule")
    watch(STATS)
    assert emit.RECORD not in jax.jit(bump).lower(X).as_text()
    jax.jit(bump)(X)
    assert steps(watch) == [(0, 3)]
    why = {"missing": "this build has no native handler", "unfit": "does not fit this jaxlib"}
    assert why[fault] in watch.status()["frameworks"]["jax"]


def test_the_native_handler_is_used_and_calls_no_python(watch):
    watch(STATS)
    text = jax.jit(bump).lower(X).as_text()
    assert emit.RECORD in text
    assert "callback" not in text
    assert watch.status()["frameworks"]["jax"] == "active"


@pytest.mark.parametrize(("name", "broken"), [("RECORD", "no_such_target"), ("_trace", None)])
def test_a_program_that_fails_with_our_taps_runs_without_them(watch, monkeypatch, name, broken):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    watch(STATS)
    jax.jit(bump).lower(X)
    monkeypatch.setattr(emit, name, broken)
    np.testing.assert_array_equal(jax.jit(lambda x: bump(x))(X), X + 1)
    (problem,) = session.runtime.guard.problems.values()
    assert "runs without its taps" in problem
