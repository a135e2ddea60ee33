"""Adds what a rule's `replay` has found to a NaN's fault, and puts it into words."""

from collections.abc import Iterator

from debug_agent.agent.analysis.why.run import Row, RunReader, parsed
from debug_agent.diagnosis.nonfinite.replay import EVENT, Replay
from debug_agent.protos.processes import line_of

_PLAIN_NAMES = {
    **dict.fromkeys(["div", "reciprocal"], "division"),
    **dict.fromkeys(["pow", "integer_pow"], "power"),
    **dict.fromkeys(["log", "log1p", "log2", "log10"], "logarithm"),
    **dict.fromkeys(["sqrt", "rsqrt"], "square root"),
    **dict.fromkeys(["mm", "bmm", "addmm", "dot_general"], "matrix product"),
    **dict.fromkeys(["_to_copy", "convert_element_type"], "cast"),
    "exp": "exponential",
    "mul": "multiplication",
}


def with_replay(run: RunReader, fault: Row) -> Row:
    sql = "SELECT details FROM events WHERE kind = ? AND attempt = ? AND step = ? AND rank = ?"
    rows = run.rows(sql + " ORDER BY seq", EVENT, fault["attempt"], fault["step"], fault["rank"])
    details = parsed(rows[0]["details"], dict) if rows else {}
    if "outcome" not in details:
        return fault
    replay = Replay(**{key: details[key] for key in Replay._fields if key in details})
    fault = fault | {"replay": replay._asdict()}
    if replay.frames and not fault.get("already_bad"):
        fault |= {"frames": list(replay.frames), "source": line_of(replay.frames[0])}
    if not replay.op or fault.get("already_bad"):
        return fault
    fault |= {"op": replay.op, "phase": replay.phase or fault["phase"]}
    if replay.part != "update":
        # The op itself has been found, so it no longer matters how much was watched around it.
        doubts = [doubt for doubt in fault["doubts"] if "may have begun earlier" in doubt]
        site = replay.site or (fault["site"] if replay.part == "model" else None)
        fault |= {"site": site, "doubts": doubts, "sure": not doubts, "inputs_finite": None}
    return fault


def op_of(fault: Row) -> str:
    """Such as "the division (aten.div) in blocks.0"."""
    replay = fault["replay"]
    plain = _PLAIN_NAMES.get(replay["op"].rpartition(".")[2].rstrip("_"))
    text = f"the {plain} ({replay['op']})" if plain else f"the op {replay['op']}"
    if replay["part"] == "update":
        return text
    if fault["site"]:
        layer = "" if replay["iteration"] is None else f", layer {replay['iteration']},"
        return f"{text} in {fault['site']}{layer}"
    function = replay["frames"][0].rpartition(" in ")[2] if replay["frames"] else "<module>"
    inside = "" if function.startswith("<") else f" in {function}()"
    return f"{text}{inside}, outside the model,"


def evidence(replay: Row) -> Iterator[str]:
    if replay["outcome"] == "not run":
        if replay["part"] != "update":
            yield f"The replay could not run: {replay['reason']}."
        return
    if replay["outcome"] == "gone":
        suspect = (
            "the compiler" if replay["was_compiled"] else "the device, or state that has changed"
        )
        yield f"Replayed op by op, it does not repeat; suspect {suspect}."
        return
    if replay["operands"]:
        yield f"The op was given: {replay['operands']}."
    precision = {
        "gone": ", but not in higher precision",
        "repeats": ", in higher precision too",
        "": "; higher precision was not tried",
    }
    if replay["part"] == "model" or replay["higher_precision"]:
        yield f"Replayed op by op, it repeats{precision[replay['higher_precision']]}."


def advice(replay: Row) -> str | None:
    if replay["outcome"] == "gone":
        if replay["was_compiled"]:
            return "run without the compiler, and find its faulty op with `debug-agent bisect`"
        return "run the same batch on another device, and look for uninitialised memory"
    if replay["outcome"] != "repeats":
        return None
    if replay["was_given"]:
        return "check the labels, masks and weights that this line uses"
    if replay["higher_precision"] == "gone":
        return "compute that line in higher precision, or scale its operands down"
    return (
        "keep its operands away from that edge, with a clamp or an epsilon that the dtype can hold"
    )
