"""Puts one fault's evidence into sentences: the lines between the headline and the advice."""

from collections.abc import Iterator, Sequence

from debug_agent.agent.analysis.why import causes, replays
from debug_agent.agent.analysis.why.run import Row
from debug_agent.protos.processes import is_installed, user_line

_MAX_FRAMES = 8
_MAX_PLACES = 8
_MAX_MESSAGE_LINES = 12


def abridged(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return ", ".join(map(str, numbers[:10])) + more


def lines(fault: Row) -> Iterator[str]:
    if fault["source"] not in (None, "", fault["user_source"]):
        yield f"Source: {fault['source']}"
    if fault["kind"] in ("crash", "killed"):
        yield from _ending(fault)
    elif fault["kind"] in ("nan", "inf") and "seen_at" in fault:
        path = f"[{fault['path']}]" if fault["path"] else ""
        place = f"{fault['tensor']}{path} of {fault['seen_at']}"
        yield f"First seen in the {place}: {fault['message']}."
    elif fault["kind"] != "training_loop" or fault["message"] not in fault["cause"]:
        yield f"{'Rule ' + fault['rule'] if 'rule' in fault else 'Seen'}: {fault['message']}."
    if bad := fault.get("already_bad"):
        yield _since_when(bad, fault["step"])
    elif "replay" in fault:
        yield from replays.evidence(fault["replay"])
    yield from fault.get("changes", ())
    if fault.get("tensor") == "weight" and fault.get("inputs_finite"):
        yield "Its gradient was still finite."
    elif (finite := fault.get("inputs_finite")) is not None:
        what = (
            "Its inputs were" if fault["phase"] == "forward" else "The gradient that reached it was"
        )
        yield f"{what} {'still finite' if finite else 'already not finite'}."
    if growth := [point for point in fault.get("growth", ()) if point["absmax"] is not None]:
        sizes = ", ".join(f"{point['absmax']:.3g}" for point in growth)
        yield f"Its largest value in steps {growth[0]['step']} to {growth[-1]['step']}: {sizes}."
    if len(fault.get("began_on", ())) > 1:
        yield f"It shows at the same point on ranks {abridged(fault['began_on'])}."
    if fault.get("spread_to"):
        ranks = f"rank{'s' * (len(fault['spread_to']) > 1)} {abridged(fault['spread_to'])}"
        yield f"It reached {ranks} later, probably through an all-reduce."
    for place in fault["places"][:_MAX_PLACES] if fault.get("waiting") else ():
        ranks = f"Rank{'s' * (len(place['ranks']) > 1)} {abridged(place['ranks'])}"
        call = f", in collective {place['number']}, {place['collective']}" * bool(
            place["collective"]
        )
        yield f"{ranks}: at {place['user_source'] or 'an unknown line'}{call}."
    if fault.get("waiting") and not fault["mismatch"]:
        yield f"Ranks that are waiting: {abridged(fault['waiting'])}."
    yield from _stack(fault.get("frames", []))
    for dump in fault.get("dump_files", [])[:6]:
        late = "" if dump["step"] == fault["step"] else f", taken later, at step {dump['step']}"
        what = " ".join(filter(None, (dump["site"], dump["tensor"], dump["path"])))
        yield f"Dump {dump['id']} ({what}{late}): {dump['file']}"
    yield from (f"Not sure: {doubt}." for doubt in fault["doubts"])


def _since_when(bad: Row, step: int) -> str:
    if (last := bad["last_finite"]) is None:
        when = "from the start" if step == 0 else f"since step {step} at the latest"
        return f"The {bad['path']} has been like that {when}."
    other = ", so it was not the optimizer that wrote to it" * (last == step - 1)
    return f"The {bad['path']} was last seen finite in step {last}{other}."


def _ending(fault: Row) -> Iterator[str]:
    if fault["kind"] == "crash" and causes.first_line(fault["message"]) not in fault["cause"]:
        yield f"Error: {causes.first_line(fault['message'])}"
    yield from (f"  {line}" for line in fault["message"].splitlines()[1:_MAX_MESSAGE_LINES])
    if fault["inputs"]:
        shown = (f"{x['path']}: {x['dtype']}{x['shape']}" for x in fault["inputs"])
        yield f"Inputs of {fault['site'] or 'your function'}: {'; '.join(shown)}."
    for place in ("host", "device"):
        if points := [point for point in fault["memory"] if point[f"{place}_bytes"] is not None]:
            sizes = ", ".join(str(point[f"{place}_bytes"] >> 20) for point in points)
            limit = fault["memory_limit"] if place == "host" else None
            steps = f"steps {points[0]['step']} to {points[-1]['step']}"
            of = f", of {limit >> 20} MiB" if limit else ""
            yield f"{place.title()} memory in {steps}: {sizes} MiB{of}."
    if fault["died_later"]:
        yield f"Ranks that died after it: {abridged(fault['died_later'])}."


def _stack(frames: list[str]) -> list[str]:
    """The innermost frame, and the user's own. Without any of those, the innermost few."""
    own = [frame for frame in frames[1:] if not is_installed(frame)]
    shown = frames[:1] + own if user_line(frames) else frames
    return [f"  {frame}" for frame in shown[:_MAX_FRAMES]]
