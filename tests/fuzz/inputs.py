"""Inputs that are nearly right, since those get furthest into a parser."""

from random import Random

from hypothesis import strategies as st


def joined(*pieces, most=10):
    piece = st.sampled_from(pieces)
    return st.lists(st.one_of(piece, piece, piece, st.characters()), max_size=most).map("".join)


NUMBERS = ("0", "1", "07", "1.5", ".", "9" * 18, "9" * 19, "0." + "0" * 18 + "1", "1e9", "-", "٣")
globs = joined(*"ab.*{},\\ [(?|$\n", "**", ".**.", "{a,b}", "{0..9}", "{1..999}", "{3..1}", "{,}")
sizes = joined(*NUMBERS, " ", "B", "kB", "MiB", "pib", "iB", most=4)
durations = joined(*NUMBERS, " ", "ms", "s", "m", "min", "H", "d", "1h", "30m", most=6)
ranges = joined(*NUMBERS, " ", ",", "2-5", "100-", "all", "*", most=6)
sources = joined(*NUMBERS, " ", ":", "./", "/", "a.py", ":2-5", most=6)

integers = st.integers(-2, 9) | st.sampled_from([2**31 - 1, 2**40, 2**63 - 1, -(2**63)])


def json_values(*words):
    word = st.sampled_from(words) | st.text(max_size=3)
    return st.recursive(
        st.none() | st.booleans() | integers | st.floats() | word,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(word, inner, max_size=4),
        max_leaves=8,
    )


chances = st.randoms(use_true_random=True)
"""Seeded by Hypothesis, but evenly spread: its own choices would keep to a file's first bytes."""


def damage(data: bytes, chance: Random) -> bytes:
    """Flips a bit, or overwrites, zeroes, removes or adds a stretch, or cuts the end off."""
    at, noise = chance.randrange(len(data)), chance.randbytes(chance.randint(1, 8))
    head, tail = data[:at], data[at:]
    flipped = head + bytes([tail[0] ^ 1 << chance.randrange(8)]) + tail[1:]
    overwritten = head + noise + tail[len(noise) :]
    zeroed = head + bytes(len(tail[:64])) + tail[64:]
    resized = [head + tail[len(noise) :], head + noise + tail, head, b""]
    return chance.choice([flipped, overwritten, zeroed] * 3 + resized)


def damaged(data):
    return chances.map(lambda chance: damage(data, chance))
