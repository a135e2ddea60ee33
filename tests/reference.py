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


def checksum(array):
    """As docs/store.md defines it."""
    flat = np.ascontiguousarray(array).ravel()
    words = flat.view(f"<u{min(flat.itemsize, 4)}").astype(np.uint32)
    h = words + np.arange(1, words.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return f"{(h ^ (h >> 16)).sum(dtype=np.uint32):08x}"
