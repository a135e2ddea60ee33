"""A run goes wrong, `why` names the line, and an edit of the config looks closer as it trains."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

from debug_agent.agent import open_store

COMMAND = str(Path(sys.executable).with_name("debug-agent"))
SCRIPT = Path(__file__).resolve().with_name("finetune.py")
LOG = Path("train.log")
STEPS = 3

EDIT = f"""
[probe.gate]
match = "transformer.drop.gate"
actions = ["stats", "dump"]
limit = {STEPS}
"""

# On XLA the default config reads only the loss. This rule reads the blocks, and so finds the layer.
XLA_CONFIG = """
[rule.nan]
when = "nonfinite"
match = "transformer.{drop,h.*}"
tensors = "output"
"""


def count(rows: str) -> int:
    return len(open_store("runs").query(f"FROM {rows}")) if Path("runs").exists() else 0


def wait(condition: Callable[[], object], run: subprocess.Popen[bytes]) -> None:
    while not condition():
        if run.poll() is not None:
            sys.exit(f"the run ended early:\n{LOG.read_text()}")
        time.sleep(1)


def show(*arguments: str) -> None:
    print("\n$ debug-agent", shlex.join(arguments), flush=True)
    subprocess.run([COMMAND, *arguments])


def look_into(run: subprocess.Popen[bytes], ranks: int) -> None:
    wait(lambda: count("events WHERE kind = 'rule'"), run)
    print(*(line for line in LOG.read_text().splitlines() if line.startswith("step")), sep="\n")
    show("why")

    print(f"\nThe run goes on. To see the divisor, add this to probes.toml:\n{EDIT}", flush=True)
    with Path("probes.toml").open("a") as config:
        config.write(EDIT)
    wait(lambda: count("dumps") == STEPS * ranks, run)
    print(">>> scores = open_store('runs').load(dump)")
    store = open_store("runs")
    for dump in store.query("FROM dumps ORDER BY step, rank").to_pylist():
        sums = store.load(dump).sum(axis=-1)
        found = f"{(sums == 0).sum()} of {sums.size} tokens have scores that sum to 0"
        print(f"step {dump['step']}, rank {dump['rank']}: {found}")


def demonstrate(model: str, on_xla: bool) -> None:
    ranks = 1 if on_xla else 2
    if on_xla:
        Path("probes.toml").write_text(XLA_CONFIG)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [] if on_xla else [*torchrun, f"--nproc-per-node={ranks}"]
    script = [str(SCRIPT), f"--model={model}", "--steps=1000", "--until=done", *["--xla"] * on_xla]
    typed = "python finetune.py --xla" if on_xla else "torchrun --nproc-per-node=2 finetune.py"
    print("$ debug-agent run --", typed, flush=True)
    command = [COMMAND, "run", "--", sys.executable, *launcher, *script]
    with (
        LOG.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as run,
    ):
        try:
            look_into(run, ranks)
        finally:
            Path("done").touch()
    if run.returncode:
        sys.exit(f"the run failed:\n{LOG.read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a directory")
    parser.add_argument("--xla", action="store_true", help="one rank on torch_xla")
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        # A directory of its own for the socket, so that an agent of yours is left alone.
        os.environ.pop("DEBUG_AGENT_ADDRESS", None)
        os.environ["TMPDIR"] = directory
        demonstrate(model, options.xla)


if __name__ == "__main__":
    main()
