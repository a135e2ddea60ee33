"""The trace is read with the schema that Perfetto publishes, and paired as its importer does."""

import io
import random
from collections import defaultdict

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from debug_agent.agent.analysis.timeline import Timeline
from tests.agent.ui.stores import Made, event

TRAIN = """
    from debug_agent import adapters

    adapters.attach(run="pair", required=True)
    for step in range(3):
        adapters.step(step)
        with adapters.scope("outer"), adapters.scope("é <b>"):
            pass
"""


def read(data):
    """Slices and instants, as (process, track, name, start, duration, arguments)."""
    trace = Trace.FromString(data)
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "a field is not in the schema"
    assert all(packet.trusted_packet_sequence_id for packet in trace.packet)
    described = [p.track_descriptor for p in trace.packet if p.HasField("track_descriptor")]
    tracks = {track.uuid: track for track in described}
    pids = [track.process.pid for track in described if track.HasField("process")]
    assert len(tracks) == len(described) and len(set(pids)) == len(pids) and all(pids)
    found, stacks = [], defaultdict(list)
    packets = (packet for packet in trace.packet if packet.HasField("track_event"))
    for packet in sorted(packets, key=lambda packet: packet.timestamp):
        track, kind = tracks[packet.track_event.track_uuid], packet.track_event.type
        if kind == TrackEvent.TYPE_SLICE_BEGIN:
            stacks[track.uuid].append(packet)
            continue
        is_instant = kind == TrackEvent.TYPE_INSTANT
        begin = packet if is_instant else stacks[track.uuid].pop()
        duration = None if is_instant else packet.timestamp - begin.timestamp
        notes = begin.track_event.debug_annotations
        arguments = {note.name: getattr(note, note.WhichOneof("value")) for note in notes}
        process = tracks[track.parent_uuid].process.process_name
        found.append(
            (process, track.name, begin.track_event.name, begin.timestamp, duration, arguments)
        )
    assert not any(stacks.values())
    return found


def timeline(made):
    Timeline(made.open(), "a").write(file := io.BytesIO())
    return read(file.getvalue())


def test_each_ranks_spans_are_found(agent):
    agent.start('[probe.time]\nmatch = "**"\nactions = ["trace"]')
    for rank in range(2):
        agent.python(TRAIN, env={"RANK": rank})
    assert "spans: 12" in agent.cli("trace", "-o", "all.pftrace").stdout
    found = read((agent.directory / "all.pftrace").read_bytes())
    spans = [(p, *rest, args["step"]) for p, track, *rest, args in found if "thread" in track]
    sql = "SELECT 'rank ' || rank || ' on ' || host, site, start_ns, duration_ns, step FROM spans"
    assert sorted(spans) == sorted(agent.values(sql))
    assert len({span[0] for span in spans}) == 2
    assert [row[2] for row in found if row[1] == "steps"] == ["step 0", "step 1", "step 2"] * 2

    agent.cli("trace", "-o", "part.pftrace", "--ranks", "1", "--steps", "2")
    part = read((agent.directory / "part.pftrace").read_bytes())
    assert part == [row for row in found if "rank 1" in row[0] and row[5]["step"] == 2]
    assert 'actions = ["trace"]' in agent.cli("trace", "--steps", "99", code=2).stderr
    assert "cannot write" in agent.cli("trace", "-o", "absent/t", code=2).stderr


def test_overlapping_and_empty_spans_keep_their_own_ends(tmp_path):
    chance, made = random.Random(0), Made(tmp_path)
    spans = [(f"s{n}", chance.randrange(40), chance.randrange(12)) for n in range(300)]
    rows = [{"site": s, "start_ns": t, "duration_ns": d, "thread": "main"} for s, t, d in spans]
    made.add("spans", rows)
    assert sorted(row[2:5] for row in timeline(made) if row[1] == "thread main") == sorted(spans)


def test_events_have_tracks_and_restarts_have_processes(tmp_path):
    made = Made(tmp_path)
    rows = [
        event("compilation", "new shape", "x grew", time=50, duration_ns=7000, frames="m.py:3"),
        event("compilation", "new shape", "x grew", time=90, duration_ns=9000, frames="m.py:3"),
        event("execution", "print", time=60),
        event("rule", "blowup", "NaN", time=70, site="fc", attempt=1),
    ]
    made.add("events", rows)
    found = timeline(made)
    assert [row[:5] for row in found] == [
        ("rank 0 on node", "compilations", "new shape", 43_000, 7000),
        ("rank 0 on node", "executions", "print", 60_000, None),
        ("rank 0, attempt 1 on node", "rule firings", "blowup", 70_000, None),
        ("rank 0 on node", "compilations", "new shape (1 more)", 90_000, None),
    ]
    assert found[0][5] == {"step": 0, "count": 1, "message": "x grew", "frames": "m.py:3"}
    assert (found[2][5]["site"], found[3][5]["total_ns"]) == ("fc", 9000)
