"""Starts an agent and a training run, edits the config while it trains, and shows the results."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from debug_agent.agent import open_store

COMMAND = str(Path(sys.executable).with_name("debug-agent"))

EDIT = """
[probe.attention]
match = "transformer.h.{0,5}.attn"
tensors = ["output", "grad"]
limit = 2

[probe.hidden]
match = "transformer.ln_f"
actions = ["dump"]
limit = 1
"""


@contextmanager
def running(command: Sequence[str | Path]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait(condition: Callable[[], object], *processes: subprocess.Popen[bytes]) -> None:
    while not condition():
        for process in processes:
            if process.poll() is not None:
                sys.exit(f"{process.args!r} ended early, with exit code {process.returncode}")
        time.sleep(0.5)


def show(*arguments: str) -> None:
    print("\n$ debug-agent", subprocess.list2cmdline(arguments), flush=True)
    subprocess.run([COMMAND, *arguments], check=True)


def demonstrate(directory: Path, options: argparse.Namespace) -> None:
    config, done, store = directory / "probes.toml", directory / "done", directory / "runs"
    config.write_text('[store]\nurl = "runs"\n')
    ranks = 1 if options.xla else 2
    training = [Path(__file__).with_name("finetune.py"), "--model", options.model]
    training += ["--steps=1000", f"--until={done}", *["--xla"] * options.xla]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [] if options.xla else [*torchrun, f"--nproc-per-node={ranks}"]

    def on_every_rank(table: str, condition: str) -> bool:
        return (
            len(open_store(store).query(f"SELECT DISTINCT rank FROM {table} {condition}")) == ranks
        )

    with running([COMMAND, "start", "--config", config]) as agent:
        wait(lambda: not subprocess.run([COMMAND, "status"], capture_output=True).returncode, agent)
        with running([sys.executable, *launcher, *training]) as run:
            wait(lambda: on_every_rank("notes", "WHERE step >= 2"), run, agent)
            print(f"\nThe run goes on. Adding this to {config.name}:\n{EDIT}", flush=True)
            config.write_text(config.read_text() + EDIT)
            wait(lambda: on_every_rank("stats", "GROUP BY rank HAVING count(*) >= 8"), run, agent)
            done.touch()
            if run.wait():
                sys.exit("the training run failed")
        show("status")
        show("show", "transformer.h.*.attn")
        show("query", "SELECT id, rank, step, site, dtype, shape FROM dumps ORDER BY rank")
    opened = open_store(store)
    print("\n>>> open_store(...).load(dump)")
    for dump in opened.query("FROM dumps ORDER BY rank").to_pylist():
        array = opened.load(dump)
        print(f"rank {dump['rank']}: {array.dtype}{list(array.shape)}, starting {array.flat[:3]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--xla", action="store_true", help="one rank on torch_xla")
    with tempfile.TemporaryDirectory() as directory:
        # A directory of its own for the socket, so that an agent of yours is left alone.
        os.environ.pop("DEBUG_AGENT_ADDRESS", None)
        os.environ["TMPDIR"] = directory
        demonstrate(Path(directory), parser.parse_args())


if __name__ == "__main__":
    main()
