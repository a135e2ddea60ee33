"""The kernel against NumPy, for every dtype, on every instruction set that this machine has."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from debug_agent.adapters.native import DTYPES, _kernel, summarize, summarize_array
from debug_agent.adapters.native._kernel import HostReader
from debug_agent.protos.dtypes import numpy_dtype
from debug_agent.protos.histogram import Histogram
from debug_agent.protos.summary import Summary
from tests.reference import assert_histogram, assert_statistics, checksum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module", autouse=True, params=_kernel.instruction_sets())
def instruction_set(request):
    assert _kernel.use_instruction_set(request.param)
    yield
    _kernel.use_instruction_set(_kernel.instruction_sets()[0])


def check(array, threads=1):
    summary = Summary.unpack(summarize_array(array, True, threads))
    row = {key: None if value != value else value for key, value in summary._asdict().items()}
    assert_statistics(row, array)
    assert f"{summary.checksum:08x}" == checksum(array)
    assert summarize_array(array, False, threads)[:72] == summary.pack()[:72]
    counted = summarize_array(array, True, threads, histogram=True)
    assert counted[:76] == summary.pack()[:76]
    assert_histogram(vars(Histogram.unpack(counted, array.dtype.name)), array)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("size", [0, 1, 15, 64, 1000, 70_001])
def test_any_bits(name, size):
    bits = np.random.default_rng(size).integers(0, 256, size * numpy_dtype(name).itemsize, np.uint8)
    array = (bits & 1 if name == "bool" else bits).view(numpy_dtype(name))
    check(np.where(np.abs(array) > 1e300, 0, array) if name == "float64" else array)


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "shape", ["normal", "positive", "largest", "smallest", "constant", "outlier"]
)
def test_hard_distributions(name, shape):
    dtype, noise = numpy_dtype(name), np.random.default_rng(0).normal(size=50_000)
    limits = ml_dtypes.finfo(dtype)
    values = {
        "normal": noise,
        "positive": noise.clip(0),
        "largest": np.tanh(noise) * float(limits.max) / (1000 if name == "float64" else 1),
        "smallest": noise * float(limits.smallest_normal) * 4,
        "constant": noise * 0 + 0.1,
        "outlier": np.concatenate([[6e4], noise * 1e-3]),
    }
    check(values[shape].astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_spread_of_one_at_a_mean_of_a_million(dtype):
    check(np.random.default_rng(0).normal(1e6, 1, 300_000).astype(dtype))


@pytest.mark.parametrize("name", [name for name in DTYPES if "float" in name])
@pytest.mark.parametrize("spread", [0, 1, 6, 30, 100])
def test_finite_floats_over_few_or_many_powers_of_two(name, spread):
    """Whole exponents put a third of the values on the edges of bins."""
    chance, limits = np.random.default_rng(spread), ml_dtypes.finfo(numpy_dtype(name))
    for centre in (0, max(limits.minexp, -140), min(limits.maxexp, 140)):
        powers = np.exp2(np.round(chance.normal(centre, spread, 9_000 + 32 * spread)))
        values = powers * chance.choice([0, -0.0, 1, -1, 1.25, -1.75], len(powers))
        array = values.astype(numpy_dtype(name))
        array = array[np.isfinite(array)]
        counted = summarize_array(array, histogram=True)
        assert_histogram(vars(Histogram.unpack(counted, name)), array)


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.uint32])
def test_integers_in_and_out_of_the_histograms_range(dtype):
    check(np.random.default_rng(0).integers(-3, 520, 5_000).astype(dtype))


def test_the_largest_doubles():
    check(np.array([np.finfo(np.float64).max, np.finfo(np.float64).max / 2] * 50))


@given(
    arrays.arrays(st.sampled_from([np.float16, np.float32, np.int8]), st.integers(0, 300)),
    st.integers(0, 3),
)
def test_any_array_at_any_alignment(array, skip):
    check(array[skip:])


def test_threads_change_no_bit():
    array = np.random.default_rng(0).normal(size=3_000_001).astype(np.float32)
    array[[5, 2_000_000]] = np.nan, np.inf
    check(array, threads=4)
    assert len({summarize_array(array, True, threads) for threads in (1, 2, 5)}) == 1


def test_a_checksum_depends_on_the_order():
    first, second = (summarize_array(np.float32(v), True) for v in ([1, 2], [2, 1]))
    assert Summary.unpack(first).checksum != Summary.unpack(second).checksum


@pytest.mark.parametrize(("address", "dtype"), [(0, 1), (8, 99)])
def test_bad_arguments(address, dtype):
    with pytest.raises(ValueError, match=r"no memory|DTYPES"):
        summarize(address, 1, dtype, False, 1)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_the_quick_check_finds_exactly_the_arrays_that_are_not_finite(dtype):
    own, chance = numpy_dtype(dtype), np.random.default_rng(0)
    arrays = [np.full(size, ml_dtypes.finfo(own).max, own) for size in chance.integers(1, 99, 60)]
    for array in arrays[::2]:
        array[chance.integers(len(array))] = chance.choice([np.nan, np.inf, -np.inf])
    reader = HostReader(np.ndarray, lambda x, _: (x.ctypes.data, DTYPES[dtype], x.shape), lambda: 1)
    assert reader.nonfinite([*arrays, None]) == list(range(0, 60, 2))
