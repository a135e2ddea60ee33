"""For each kind of fault, one sentence that says what went wrong, and one that says what to try."""

import re

from debug_agent.agent.analysis.why import replays
from debug_agent.agent.analysis.why.run import Row
from debug_agent.protos.health import HEALTH_FIGURES

NEAR_THE_LIMIT = 0.85

_OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|MemoryError|can(no|')t allocate|RESOURCE_EXHAUSTED|bad_alloc"
)
_NATIVE_FAULTS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")

_ADVICE = {
    "spike": "check this step's batch and learning rate, and `debug-agent show --trend absmax`",
    "threshold": "see since when it has grown, with `debug-agent show --trend absmax`",
    "recompiles": "pad the inputs to a few shapes, and keep changing Python values out of the call",
    "rank_drift": "check that all ranks start from the same weights, and average every gradient",
    "stall": "read the stack for what the rank waits for; if it is only slow, raise `after`",
}


def cause(fault: Row) -> str:
    kind, site, message = fault["kind"], fault["site"], first_line(fault["message"])
    rank, step = f"rank {fault['rank']}", f"step {fault['step']}"
    inside = f" in {site}" if site else ""
    if kind in ("nan", "inf") and (buffer := fault.get("spoiled")):
        text = (
            f"The buffer {buffer['path']} of {buffer['site']} was spoiled at {step} on {rank}, "
            f"though no weight was: {_nonfinite(fault)}"
        )
    elif kind in ("nan", "inf"):
        found = _nonfinite(fault)
        text = f"{found[0].upper()}{found[1:]} at {step} on {rank}"
    elif kind == "training_loop":
        text = fault["message"]
    elif kind == "crash" and (left := fault["left_before"]):
        text = (
            f"Rank {left[0]['rank']} left at step {left[0]['step']}, "
            f"while {rank} still needed it for a collective at {step}"
        )
    elif kind == "crash":
        what = "ran out of memory" if _is_out_of_memory(fault) else "crashed"
        text = f"Rank {fault['rank']} {what}{inside} at {step}, with {message}"
    elif kind == "killed":
        by = f" by {fault['signal']}" if fault["signal"] else ""
        why = ", probably for lack of memory" if _is_out_of_memory(fault) else ""
        text = f"Rank {fault['rank']} was killed{by} at {step} or soon after{why}"
    elif kind == "stall":
        text = f"Rank {fault['rank']} stopped making progress at {step}"
    elif kind == "recompiles":
        text = f"One line kept compiling again, up to {step} on {rank}"
    elif kind == "rank_drift":
        text = f"Replicas had drifted apart by {step}: {message}"
    else:
        text = f"At {step} on {rank}, {message}"
    return text.rstrip(".") + "."


def advice(fault: Row) -> str:
    kind = fault["kind"]
    if kind in ("nan", "inf"):
        if fault.get("spoiled") or fault.get("tensor") == "buffer":
            return "leave that batch out, and reset the buffer: skipping an update does not undo it"
        if fault.get("already_bad"):
            return "look at the checkpoint, the initialisation, and code that writes to the weights"
        if _is_in_update(fault):
            return "check the learning rate, and that the optimizer's epsilon is not 0 in its dtype"
        if "replay" in fault and (from_replay := replays.advice(fault["replay"])):
            return from_replay
        if not fault["site"] or fault.get("inputs_finite") is False:
            return "check the batch, the loss, and the code that runs between the modules"
        return f'add a probe with op = "*" and match = "{fault["site"]}", to find the op'
    if fault.get("advice"):
        return str(fault["advice"])
    if kind == "spike" and fault.get("note"):
        return "look at that step's batch, and at what changed before it"
    if fault.get("stat") in HEALTH_FIGURES:
        return "see how it came about, and in which other layers, with `debug-agent health`"
    if fault.get("mismatch"):
        return "look for a collective under `if rank == ...`, or for unequal numbers of batches"
    if kind not in ("crash", "killed"):
        return _ADVICE.get(kind, "look at the rule's row in the table events")
    if _is_out_of_memory(fault):
        return (
            "use a smaller batch or shorter inputs; if memory grows with each step, find the leak"
        )
    if fault["left_before"]:
        return "give every rank the same number of batches, and have all ranks exit together"
    if kind == "crash":
        return "start at that line" + ", and compare these inputs with what it expects" * bool(
            fault["inputs"]
        )
    if fault["signal"] in _NATIVE_FAULTS:
        return "native code failed; read the job's log, and run again with PYTHONFAULTHANDLER=1"
    if fault["signal"] in ("SIGKILL", None):
        return (
            "look for the out-of-memory killer in `dmesg`, and for a limit in the scheduler's log"
        )
    return "look in the scheduler's or launcher's log for a time limit or a preemption"


def first_line(text: str | None) -> str:
    line = (text or "").strip().partition("\n")[0]
    return line if len(line) <= 300 else f"{line[:300]}..."


def _nonfinite(fault: Row) -> str:
    what, site, replay = _word(fault), fault["site"], fault.get("replay", {})
    if bad := fault.get("already_bad"):
        name = f"the {'buffer ' * (bad['tensor'] == 'buffer')}{bad['path']} of {bad['site']}"
        return f"{name} already held {_word(bad)} when the forward pass used it"
    if _is_in_update(fault):
        by = f", in {replays.op_of(fault)}," if replay.get("op") else ""
        target = fault["path"] if fault["tensor"] == "weight" else fault["tensor"]
        return f"the optimizer's update{by} put {what} into the {target} of {fault['seen_at']}"
    if replay.get("op") and replay["was_given"]:
        return f"{replays.op_of(fault)} was given data that was already not finite"
    if replay.get("op"):
        backward = "the backward pass of " * (replay["phase"] == "backward")
        return f"{backward}{replays.op_of(fault)} caused {what}"
    if not site:
        return f"the {fault.get('note', 'loss')} became {what}"
    if fault["tensor"] in ("weight", "optimizer_state", "buffer", "update"):
        tensor = " ".join(filter(None, (fault["tensor"].replace("_", " "), fault["path"])))
        return f"the {tensor} of {fault['seen_at']} came to hold {what}"
    if fault["inputs_finite"] is False and fault["tensor"] == "input":
        return f"the data given to {site} already held {what}"
    if fault["inputs_finite"] is False:
        return f"the {fault['phase']} pass of {site} was given {what}"
    verb = "produced" if fault["inputs_finite"] else "was the first to show"
    return f"the {fault['phase']} pass of {site} {verb} {what}"


def _word(found: Row) -> str:
    return "NaN" if found["kind"] == "nan" else "inf"


def _is_in_update(fault: Row) -> bool:
    is_new_weight = fault.get("tensor") == "weight" and fault["phase"] != "forward"
    in_replay = fault.get("replay", {}).get("part") == "update" and "seen_at" in fault
    return bool(in_replay or (is_new_weight and fault["inputs_finite"]))


def _is_out_of_memory(fault: Row) -> bool:
    if fault["kind"] == "crash":
        return _OUT_OF_MEMORY.search(fault["message"]) is not None
    used = fault["memory"][-1]["host_bytes"] or 0 if fault["memory"] else 0
    is_full = bool(fault["memory_limit"]) and used >= NEAR_THE_LIMIT * fault["memory_limit"]
    return is_full and fault["signal"] in ("SIGKILL", None)
