"""The independent answer for statistics and checksums: NumPy, in float64 or wider."""

import numpy as np
import pytest


def statistics(array):
    # Wider than float64 where the machine has it, so that squares of huge values stay finite.
    with np.errstate(invalid="ignore"):
        values = np.asarray(array).astype(np.float64).ravel()
    finite = values[np.isfinite(values)].astype(np.longdouble)
    counts = {
        "numel": values.size,
        "nan": int(np.isnan(values).sum()),
        "inf": int(np.isinf(values).sum()),
        "zeros": int((values == 0).sum()),
    }
    if not finite.size:
        return counts | dict.fromkeys(["min", "max", "mean", "std", "l2"])
    figures = finite.min(), finite.max(), finite.mean(), finite.std(), np.sqrt((finite**2).sum())
    with np.errstate(over="ignore"):
        return counts | dict(
            zip(["min", "max", "mean", "std", "l2"], map(float, figures), strict=True)
        )


def assert_statistics(row, array, rel=1e-5):
    """Counts and extremes are exact. The mean is judged against the spread, as it may be near 0."""
    expected = statistics(array)
    exact = ("numel", "nan", "inf", "zeros", "min", "max")
    assert {key: row[key] for key in exact} == {key: expected[key] for key in exact}
    if expected["mean"] is None:
        assert (row["mean"], row["std"], row["l2"]) == (None, None, None)
        return
    rounding = abs(expected["mean"]) * 1e-14
    assert row["mean"] == pytest.approx(
        expected["mean"], rel=0, abs=rel * expected["std"] + rounding
    )
    assert row["std"] == pytest.approx(expected["std"], rel=rel, abs=rounding)
    assert row["l2"] == pytest.approx(expected["l2"], rel=rel, abs=0)


def assert_attention(row, dump, logits, seen):
    """`logits` is the whole matrix, and `seen` is False where it is masked."""
    seen = np.broadcast_to(np.asarray(seen), logits.shape)
    low, high = np.where(seen, logits, np.inf).min(-1), np.where(seen, logits, -np.inf).max(-1)
    expected = np.where(seen.any(-1, keepdims=True), np.stack([low, high], -1), 0)
    close = {"rtol": 0, "atol": 1e-5 * np.abs(expected).max(), "err_msg": row["site"]}
    np.testing.assert_allclose([row["min"], row["max"]], [low.min(), high.max()], **close)
    np.testing.assert_allclose(dump.reshape(expected.shape), expected, **close)


def checksum(array):
    """As docs/store.md defines it."""
    flat = np.ascontiguousarray(array).ravel()
    words = flat.view(f"<u{min(flat.itemsize, 4)}").astype(np.uint32)
    h = words + np.arange(1, words.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return f"{(h ^ (h >> 16)).sum(dtype=np.uint32):08x}"


def histogram(array):
    """Each bin's count, as docs/store.md defines them."""
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):
        values = array.astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if "float" in array.dtype.name:
        edges = 2.0 ** np.arange(-126, 129)
        bins = np.sign(values) * edges[np.searchsorted(edges[:-1], np.abs(values))]
    else:
        bins = values.clip(-1, 512)
    return dict(zip(*(x.tolist() for x in np.unique(bins, return_counts=True)), strict=True))


def assert_histogram(row, array):
    """For a row of `histograms`, or the fields of a `Histogram`."""
    assert list(zip(row["bins"], row["counts"], strict=True)) == list(histogram(array).items())
    expected = statistics(array)
    assert (row["nan"], row["inf"]) == (expected["nan"], expected["inf"])
    if expected["min"] is not None:
        assert (row["min"], row["max"]) == (expected["min"], expected["max"])
