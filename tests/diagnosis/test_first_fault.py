"""Where a NaN or inf began, given one step's rows."""

import random

import pytest

from debug_agent.diagnosis.nonfinite.origin import Reading, first_fault


def step(*rows):
    """Each row is `site tensor`, then `nan` or `inf` if it holds one, or `zeros`."""
    readings = []
    for seq, row in enumerate(rows):
        site, tensor, *holds = row.split()
        phase = "forward" if tensor in ("input", "output") else "backward"
        counts = (holds.count(kind) for kind in ("nan", "inf", "zeros"))
        readings.append(Reading(seq, site, tensor, "", phase, 0, 8, *counts))
    return readings


def blamed(readings, notes=(), **options):
    fault = first_fault(readings, dict(notes), **options)
    return fault and (fault.site, fault.kind, fault.inputs_finite)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["a output", "b output", "b grad"], None),
        (["a output", "b input", "b output nan", "c output nan"], ("b", "nan", True)),
        (["a output", "b output nan"], ("b", "nan", None)),
        (["a input nan", "a output nan"], ("a", "nan", False)),
        # An op of the parent's, between two children.
        (["p input", "p.a output", "p.b input nan", "p.b output nan"], ("p", "nan", True)),
        # A gradient is made by the site that used the tensor.
        (["a output", "b output", "b grad", "a grad nan"], ("b", "nan", True)),
        (["c grad", "b grad", "a grad nan", "b input_grad nan"], ("b", "nan", True)),
        (["a output", "a grad", "a weight_grad inf"], ("a", "inf", True)),
        # An inf is harmless if a module absorbs it, or if it gets no gradient.
        (["m output inf", "b input inf", "b output"], None),
        (["p.a output inf", "p output"], None),
        (["a output inf", "a grad zeros"], None),
        (["a output inf", "a grad"], ("a", "inf", None)),
    ],
)
def test_the_site_that_is_blamed_whatever_order_the_rows_come_in(rows, expected):
    readings = step(*rows)
    for seed in range(5):
        assert blamed(random.Random(seed).sample(readings, len(readings))) == expected


def test_a_finite_loss_clears_an_inf_but_not_a_nan():
    assert blamed(step("a output inf"), {"loss": 1.0}) is None
    assert blamed(step("a output inf"), {"loss": float("inf")}) == ("a", "inf", None)
    assert blamed(step("a output nan"), {"loss": 1.0}) == ("a", "nan", None)


def test_an_overflow_is_expected_only_while_the_loss_is_scaled_up():
    readings = step("a output", "a grad inf")
    assert blamed(readings, {"grad_scale": 1024}) is None
    assert blamed(readings, {"grad_scale": 0.5}) == ("a", "inf", False)


def test_a_known_mask_does_not_hide_a_later_nan():
    readings = step("m output inf", "b output nan")
    assert blamed(readings)[0] == "m"
    assert blamed(readings, benign={("m", "output", "")})[0] == "b"


def test_an_inspect_site_cannot_have_made_a_gradient():
    assert blamed(step("b grad", "a grad nan"), points={"b"}) == ("a", "nan", False)
