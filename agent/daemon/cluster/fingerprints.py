"""The checksums that ranks send for `rank_drift`, and how they travel between nodes."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.daemon.peers import Origin
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.summary import LAYOUT

MAX_PAGE_BYTES = 256 << 20
OPEN_STEPS = 4
"""How many of a rank's steps may have fingerprints arriving at one time."""

Key = tuple[str, str, str, str]
"""Site, tensor, path and position in the global array. Replicas on all ranks share the key."""


class FingerprintStamp(NamedTuple):
    rule: str
    step: int
    seq: int
    config: str
    time: float
    origin: Origin


class RankFingerprints(NamedTuple):
    """The fingerprints that one rank sent in one batch, for one rule and step. Variables call this
    a sheet; a page is a file of sheets."""

    stamp: FingerprintStamp
    keys: tuple[Key, ...]
    summaries: bytes

    @property
    def size(self) -> int:
        return len(self.summaries) + 8 * len(self.keys) + 512


class _Page(BaseModel):
    """Ranks that agree share their entries, so a page does not grow with their number."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    keys: list[tuple[Key, ...]]
    summaries: list[bytes]
    sheets: list[tuple[FingerprintStamp, int, int]]


class _DeviceTensor(NamedTuple):
    """A tensor, and which of one process's devices holds it."""

    key: Key
    device: str
    replica: int


class RepeatCounter:
    """Tells apart tensors that share a key on one device in one step.

    They are not replicas, but two calls of a site, or two models with one name. So the second
    gets a key of its own, and is compared only with the second of other ranks and devices.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[int, str], dict[tuple[str, int], Counter[_DeviceTensor]]] = {}
        """By rank and rule, and then by stream and step."""

    def number(self, stamp: FingerprintStamp, tensors: Iterable[_DeviceTensor]) -> Iterator[Key]:
        steps = self._counts.setdefault((stamp.origin.rank, stamp.rule), {})
        counts = steps.setdefault((stamp.origin.stream, stamp.step), Counter())
        if len(steps) > OPEN_STEPS:
            del steps[next(iter(steps))]
        for held in tensors:
            counts[held] = count = counts.get(held, 0) + 1
            key = held.key
            yield key if count == 1 else (*key[:3], f"{key[3]} #{count}")


def group_fingerprints(
    rows: Rows, origin: Origin, repeats: RepeatCounter
) -> Iterator[RankFingerprints]:
    indices, _, subjects = rows.columns["subject"]
    rules, _, names = rows.columns["rule"]
    known = [_device_tensor(subject) for subject in subjects]
    owners = list(zip(rows.columns["step"].values.tolist(), rules.tolist(), strict=True))
    ordered = sorted(range(rows.count), key=owners.__getitem__)
    for (step, rule), group in groupby(ordered, owners.__getitem__):
        members = list(group)
        seq, config, time = (rows.value(column, members[0]) for column in ("seq", "config", "time"))
        stamp = FingerprintStamp(
            names[rule], step, seq or 0, config or "", (time or 0) / 1e9, origin
        )
        yield RankFingerprints(
            stamp,
            tuple(repeats.number(stamp, (known[index] for index in indices[members].tolist()))),
            rows.columns["summary"].values[members].tobytes(),
        )


def encode_page(sheets: Sequence[RankFingerprints]) -> bytes:
    keys: dict[tuple[Key, ...], int] = {}
    summaries: dict[bytes, int] = {}
    entries = [
        (
            s.stamp,
            keys.setdefault(s.keys, len(keys)),
            summaries.setdefault(s.summaries, len(summaries)),
        )
        for s in sheets
    ]
    page = _Page.model_construct(keys=list(keys), summaries=list(summaries), sheets=entries)
    return zlib.compress(page.model_dump_json().encode(), 1)


def decode_page(data: bytes) -> list[RankFingerprints]:
    """The sheets in a page, or an empty list if the page is damaged."""
    try:
        page = _Page.model_validate_json(zlib.decompressobj().decompress(data, MAX_PAGE_BYTES))
        sheets = [
            RankFingerprints(stamp, page.keys[k], page.summaries[s]) for stamp, k, s in page.sheets
        ]
    except (zlib.error, ValidationError, IndexError):
        return []
    return [sheet for sheet in sheets if len(sheet.summaries) == len(sheet.keys) * LAYOUT.size]


@lru_cache(maxsize=1 << 15)
def _device_tensor(encoded: bytes) -> _DeviceTensor:
    subject = wire.Subject.FromString(encoded)
    whole = subject.shard.global_shape[:] if subject.HasField("shard") else subject.shape[:]
    offset = subject.shard.offset[:] if any(subject.shard.offset) else []
    key = subject.site, subject.tensor, subject.path, f"{subject.shape[:]} at {offset} of {whole}"
    return _DeviceTensor(key, subject.shard.device, subject.shard.replica)
