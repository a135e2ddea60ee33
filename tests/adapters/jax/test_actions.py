"""What a tap does with a tensor, and with odd ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from debug_agent import adapters
from tests.reference import assert_statistics, checksum

pytestmark = pytest.mark.usefixtures("path")

X = np.array([0.5, -1.0, 2.0], np.float32)


def asking(*actions, more=""):
    return f'[probe.all]\nmatch = "**"\nactions = {list(actions)}\n{more}'


def tapped(name="h"):
    return jax.jit(lambda x, *extras: adapters.inspect(x, name, *extras))


def test_statistics_checksums_and_dumps_of_every_kind_of_array(watch):
    odd = np.float32([[1e30, np.nan, 0], [-np.inf, 3, -1e30]])
    values = {
        "float32": odd,
        "bfloat16": odd.astype(jnp.bfloat16),
        "float8": X.astype(jnp.float8_e4m3fn),
        "int32": np.int32([2**31 - 1, -7, 0]),
        "int8": np.int8([-128, 5]),
        "bool": X > 0,
        "scalar": np.float32(4),
        "empty": np.zeros((0, 2), np.float32),
    }
    watch(asking("checksum", "dump"))
    tapped()(values)
    rows, dumps = ({row["path"]: row for row in t} for t in (watch.stats(), watch.dumps()))
    for name, array in values.items():
        assert_statistics(rows[name], array)
        assert (rows[name]["dtype"], rows[name]["checksum"]) == (array.dtype.name, checksum(array))
        assert dumps[name]["value"].shape == array.shape
        assert dumps[name]["value"].tobytes() == array.tobytes()


def test_complex_numbers_keys_and_half_bytes(watch):
    key = jax.random.key(7)
    watch(asking("stats", "dump"))
    jax.jit(lambda x, key: tapped()([x * 1j, key, x.astype(jnp.int4)])[0])(X, key)
    assert [(row["dtype"], row["max"]) for row in watch.stats()] == [
        ("complex64", None),
        ("uint32", 7),
        ("int4", 2),
    ]
    np.testing.assert_array_equal(watch.dumps("path = '0'")[0]["value"], X * 1j)


def test_float64(watch):
    array = np.array([1 + 2**-40, 1, 1e200])
    watch(asking("checksum"))
    with jax.enable_x64(True):
        tapped()(array)
    (row,) = watch.stats()
    assert_statistics(row, array)
    assert row["checksum"] == checksum(array)


@dataclasses.dataclass
class Plain:
    logits: object


@jax.tree_util.register_pytree_node_class
class Opaque:
    def __init__(self, inner):
        self.inner = inner

    def tree_flatten(self):
        return [self.inner], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_nested_values(watch):
    def f(x):
        tree = adapters.inspect({"z": (x, None, "text"), "a": Plain(2 * x)}, "tree")
        assert list(tree) == ["z", "a"]
        return adapters.inspect(Opaque(tree["z"][0]), "custom").inner

    watch(asking("stats"))
    jax.jit(f)(X)
    rows = [(row["site"], row["path"], row["max"]) for row in watch.stats()]
    assert rows == [("tree", "z.0", 2), ("tree", "a.logits", 4), ("custom", "0", 2)]


def test_print_call_and_trace(watch, capsys):
    records = []
    adapters.register_callback("keep", records.append)
    watch(asking("print", "call", "trace", more='callback = "keep"'))
    jax.jit(lambda x: adapters.inspect(x, "h", "label", 3 * x))(X)
    assert watch.values("SELECT site FROM spans") == ["h"]
    assert "h output forward float32[3] min=-1 max=2" in capsys.readouterr().out
    (record,) = records
    assert (record.site, record.step, record.extras[0]) == ("h", 0, "label")
    assert record.source.startswith(__file__)
    np.testing.assert_array_equal([record.value, record.extras[1]], [X, 3 * X])


def test_b15_dumps_keep_their_names_and_never_overwrite(watch):
    names = ["a/../../b", 'it\'s "q"', "\N{FIRE}", "n" * 500]

    def f(x):
        for name in 2 * names:
            x = adapters.inspect(x + 1, name)
        return x

    watch(asking("dump") + '\n[probe.second]\nmatch = "**"\nactions = ["dump"]')
    jax.jit(f)(X)
    dumps = watch.dumps()
    assert [row["site"] for row in dumps] == 2 * names
    assert [row["value"][0] for row in dumps] == [X[0] + i for i in range(1, 9)]
    assert len({row["file"] for row in dumps}) == 8
    assert not any(".." in row["file"] for row in dumps)


def test_a_dump_that_finds_no_room_is_counted(watch):
    watch(asking("stats", "dump", more='[queue]\ntensors = "1MiB"'))
    tapped()(np.ones(2**19, np.float32))
    assert (len(watch.stats()), watch.dumps()) == (1, [])
    probe = watch.probe("all")
    assert probe["dropped"] == 1
    assert "[queue] tensors" in probe["note"]


def test_readings_of_a_very_long_loop_are_stored_or_counted(watch, path):
    body = lambda c: adapters.inspect(c + 1, "h")  # noqa: E731
    watch(asking("stats"))
    jax.jit(lambda x: jax.lax.while_loop(lambda c: c < 200, body, x))(0)
    kept = 200 if path == "native" else 128
    assert [row["max"] for row in watch.stats()] == list(range(1, kept + 1))
    assert watch.probe("all")["dropped"] == 200 - kept
