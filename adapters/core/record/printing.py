"""What we print on the program's standard output."""

import os
import sys

from debug_agent.adapters.core.base.guard import is_from_signal_handler
from debug_agent.adapters.core.record.access import Observation
from debug_agent.protos.summary import MEASURED, Summary


def print_text(text: str) -> str:
    """Returns why the text could not be printed, or an empty string."""
    stream = sys.stdout
    if stream is None:
        return "standard output is closed"
    try:
        if id(stream) != id(sys.__stdout__):  # redirected within the program, as in a notebook
            print(text, file=stream, flush=True)
            return ""
        # Bypass Python's buffer: text left there by a failed write would change the exit code.
        stream.flush()
        data = f"{text}\n".encode(stream.encoding, "backslashreplace")
        while data:
            data = data[os.write(stream.fileno(), data) :]
    except (OSError, ValueError) as error:
        if is_from_signal_handler(error):
            raise
        return f"cannot print to standard output: {error}"
    return ""


def describe(seen: Observation, summary: Summary, rank: int) -> str:
    site, tensor, path, phase, dtype, shape, _ = seen.key
    what = f"{tensor}[{path}]" if path else tensor
    step = seen.stamp.readings.ref.step
    line = f"[rank {rank} step {step}] {site} {what} {phase} {dtype}{list(shape)}"
    if summary.flags & MEASURED:
        line += "".join(f" {k}={getattr(summary, k):.6g}" for k in ("min", "max", "mean", "std"))
        line += f" nan={summary.nan} inf={summary.inf}"
    return line
