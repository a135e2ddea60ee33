"""What a histogram tells, against real casts and plain counting."""

import math

import ml_dtypes
import numpy as np
import pytest

from debug_agent.adapters.native import summarize_array
from debug_agent.protos.histogram import FORMATS, Histogram
from tests.reference import assert_histogram

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = {"float16": np.float16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def of(values, dtype=np.float32):
    array = np.asarray(values, dtype)
    return Histogram.unpack(summarize_array(array, histogram=True), array.dtype.name)


def really(values, target, scaled=False):
    """The shares that a cast turns into zero, and into inf or NaN."""
    values = values[np.isfinite(values) & (values != 0)].astype(np.float64)
    if scaled:
        values = values / np.abs(values).max() * float(ml_dtypes.finfo(TYPES[target]).max)
    cast = values.astype(np.float32).astype(TYPES[target]).astype(np.float64)
    return (cast == 0).mean(), (~np.isfinite(cast)).mean()


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-20, 6), (8, 5), (0, 14), (-125, 3)])
def test_shares_enclose_those_of_a_real_cast(target, dtype, scaled, centre, spread):
    chance = np.random.default_rng(0)
    values = np.exp2(chance.normal(centre, spread, 50_000)) * chance.choice([-1, 0, 1], 50_000)
    values = np.append(values, [np.nan, np.inf]).astype(dtype)
    histogram, truths = of(values, dtype), really(values, target, scaled)
    shares = histogram.underflow(target, scaled=scaled), histogram.overflow(target, scaled=scaled)
    for share, truth in zip(shares, truths, strict=True):
        assert share.low <= truth <= share.high
        assert share.low <= share.estimate <= share.high
        if centre > -100:  # else most values share the smallest bin
            assert share.estimate == pytest.approx(truth, abs=0.01)
    exact = shares[1] if scaled else shares[0]
    assert exact.low == exact.high


@pytest.mark.parametrize("target", FORMATS)
def test_a_value_at_each_side_of_a_limit(target):
    for limit in np.float32(FORMATS[target]):
        for value in np.float32([np.nextafter(limit, 0), limit, np.nextafter(limit, np.inf)]):
            under, over = really(values := np.float32([-value]), target)
            assert of(values).underflow(target) == (under, under, under)
            assert of(values).overflow(target).high == over


def test_no_share_is_given_of_nothing_or_of_integers():
    for histogram in (of([0, np.nan]), of([]), of([1, 2], np.int32)):
        assert np.isnan(
            [histogram.underflow("e4m3", scaled=True), histogram.overflow("e4m3")]
        ).all()


def test_merging_gives_the_histogram_of_all_the_values():
    parts = [np.float32([1, 3, -0.2, 0, np.inf]), np.float32([np.nan]), np.float32([4, 1e-9, 0])]
    assert_histogram(vars(Histogram.merge(map(of, parts))), np.concatenate(parts))
    for mistake in ([], [of([1]), of([1], np.int8)]):
        with pytest.raises(ValueError, match="all of floats or all of integers"):
            Histogram.merge(mistake)


def test_imbalance_is_the_busiest_experts_load_over_the_mean():
    choices = np.random.default_rng(0).choice(6, 1000, p=[0.5, 0.2, 0, 0.1, 0.1, 0.1])
    histogram = of([*choices, -1, -1], np.int64)
    for experts in (None, 8):
        load = np.bincount(choices, minlength=experts or 0)
        assert histogram.load(experts).tolist() == load.tolist()
        assert histogram.imbalance(experts) == load.max() / load.mean()


def test_imbalance_is_unknown_if_experts_share_the_last_bin():
    assert of([0, 511], np.int32).imbalance() == 256
    assert math.isnan(of([0, 512], np.int32).imbalance())
    assert of([0, 1, 9999], np.int32).imbalance(experts=2) == 1
    assert math.isnan(of([1, 2]).imbalance())
