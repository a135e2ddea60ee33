import ml_dtypes
import numpy as np
import pytest

from debug_agent.agent.errors import AgentError
from debug_agent.agent.ui import arrays


def test_a_summary_over_several_chunks_equals_numpys(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK", 100)
    array = np.random.default_rng(0).normal(size=(3, 20, 11))
    array[2, 4, 5], array[2, 9, :2], array[0, 0, :3] = -np.inf, np.nan, 0
    finite = array[np.isfinite(array)]
    found = arrays.summary(array)
    assert [found[key] for key in ("nan", "inf", "zeros", "first_nonfinite")] == [
        2,
        1,
        3,
        [2, 4, 5],
    ]
    counts, edges = np.histogram(finite, arrays.BINS)
    assert found["histogram"] == {"counts": counts.tolist(), "edges": pytest.approx(edges)}
    counts, _ = np.histogram(abs(finite), 2.0 ** np.array(found["magnitudes"]["edges"]))
    assert found["magnitudes"]["counts"] == counts.tolist() and sum(counts) == len(finite) - 3
    assert arrays.default_index(array.shape, found["first_nonfinite"]) == "2, :, :"


@pytest.mark.parametrize(
    ("array", "low", "high"),
    [
        (np.array([-1.7e308, 1.7e308]), -1.7e308, 1.7e308),
        (np.array([5e-324, 1e-323]), 5e-324, 1e-323),
        (np.array(2.5), 2.5, 2.5),
        (np.zeros(3), 0, 0),
        (np.array([True, False]), 0, 1),
        (np.array([-128, 5], np.int8), -128, 5),
        (np.array([3 + 4j, 1]), 1, 5),
        (np.array([1, -2], ml_dtypes.bfloat16), -2, 1),
        (np.array([1, 448], ml_dtypes.float8_e4m3fn), 1, 448),
    ],
)
@pytest.mark.filterwarnings("error")
def test_odd_tensors(array, low, high):
    found = arrays.summary(array)
    assert (found["min"], found["max"], sum(found["histogram"]["counts"])) == (
        low,
        high,
        array.size,
    )
    assert np.isfinite(found["histogram"]["edges"]).all()
    (row,) = arrays.plane(array, arrays.default_index(array.shape, None))["values"]
    assert (min(row), max(row)) == (low, high)


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.full(2, np.nan)])
def test_no_finite_value_gives_no_histogram(array):
    assert arrays.summary(array)["histogram"] is None


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("1", np.s_[1]),
        ("[:, -1, 1:4]", np.s_[:, -1, 1:4]),
        ("::-1, ::2, 0", np.s_[::-1, ::2, 0]),
        ("0, :, 2", np.s_[0, :, 2]),
        ("2,3,4", np.s_[2, 3, 4]),
        ("..., 3", np.s_[..., 3]),
        ("1, ..., 1:3,", np.s_[1, ..., 1:3]),
        ("0, 1, ..., 2", np.s_[0, 1, ..., 2]),
        ("None, 0, 1", np.s_[None, 0, 1]),
    ],
)
def test_an_index_means_what_it_does_to_numpy(text, index):
    array = np.arange(60).reshape(3, 4, 5)
    assert arrays.plane(array, text)["values"] == np.atleast_2d(array[index]).tolist()


def test_a_large_plane_keeps_its_outliers_and_marks():
    array = np.ones((200, 400), np.float32)
    array[199, 399], array[4, 7], array[0, 0] = -9, np.nan, np.inf
    found = arrays.plane(array, ":, :")
    assert (found["block"], found["rows"][-1], found["columns"][-1]) == ([3, 3], 198, 399)
    expected, flags = np.ones((67, 134)), np.zeros((67, 134))
    expected[-1, -1], flags[1, 2], flags[0, 0] = -9, 2, 1
    assert (found["values"], found["flags"]) == (expected.tolist(), flags.tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (":", "leaves 3 axes"),
        ("0,0,0,0", "names 4 axes"),
        ("3", "outside an axis of size 3"),
        ("0, 2:2", "holds no value"),
        *[
            (text, "write it as for NumPy")
            for text in ("len([])", "0,,1", "0, ::0", "1.5", "..., 0, ...")
        ],
    ],
)
def test_a_bad_index_is_explained(text, message):
    with pytest.raises(AgentError, match=message):
        arrays.plane(np.zeros((3, 4, 5)), text)


@pytest.mark.parametrize(
    ("array", "texts"),
    [
        (np.array([50256, -(2**63) + 1]), ["50256", "-9223372036854775807"]),
        (np.array([1.00001, -np.inf, np.inf, np.nan], "f4"), ["1.00001", "-inf", "inf", "NaN"]),
        (np.array([True, False]), ["True", "False"]),
        (np.array([3 - 4j]), ["(3-4j)"]),
    ],
)
def test_a_cell_reads_as_numpy_prints_it(array, texts):
    assert arrays.plane(array, ":")["texts"] == [texts]
