"""Trains GPT-2 on torch_xla, and halfway through edits the config to switch probes on.

    echo '[store]' > probes.toml
    PJRT_DEVICE=CPU debug-agent run --config probes.toml -- python examples/xla_explain.py

The loop holds a mistake, a `loss.item()` before the sync, which the explanations then point at.
At the end, the stored statistics are compared with the same training in eager PyTorch.
"""

import argparse
import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch_xla
from transformers import GPT2Config, GPT2LMHeadModel

from debug_agent import adapters
from debug_agent.agent import open_store

EDIT = """
[probe.blocks]
match = "transformer.h.*"
tensors = ["output", "grad"]

[explain]
executions = true
compilations = true
"""
TEXT = b"A lazy tensor is a promise. Reading one too early makes the device keep it twice. "
LENGTH = 32


def batch(step: int) -> torch.Tensor:
    starts = torch.arange(4)[:, None] * 17 + step * 5
    return torch.tensor(list(TEXT))[(starts + torch.arange(LENGTH)) % len(TEXT)]


def config_in_force() -> str:
    command = [sys.executable, "-m", "debug_agent.agent", "status", "--json"]
    return json.loads(subprocess.check_output(command))["config_hash"]


def edit(config: Path) -> None:
    """What you would do in an editor. It waits, or this short run could end first."""
    before, deadline = config_in_force(), time.monotonic() + 60
    config.write_text(config.read_text() + EDIT)
    while config_in_force() == before:
        if time.monotonic() > deadline:
            raise SystemExit(f"the agent has not loaded {config}; see `debug-agent status`")


def train_lazily(model: GPT2LMHeadModel, steps: int, config: Path) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        if step == steps // 2:
            print(f"--- adding a probe and [explain] to {config}")
            edit(config)
        tokens = batch(step).to("xla")
        loss = model(tokens, labels=tokens).loss
        print(f"step {step}: loss {loss.item():.4f}")  # the mistake
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


def train_eagerly(model: GPT2LMHeadModel, steps: int) -> dict[tuple[int, str, str], torch.Tensor]:
    """Each block's output and its gradient, by step, site and kind."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    outputs, found = {}, {}

    def keep(block: torch.nn.Module, _: object, output: object) -> None:
        outputs[block] = output[0] if isinstance(output, tuple) else output
        outputs[block].retain_grad()

    for block in model.transformer.h:
        block.register_forward_hook(keep)
    for step in range(steps):
        model(batch(step), labels=batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for index, block in enumerate(model.transformer.h):
            found[step, f"transformer.h.{index}", "output"] = outputs[block].detach().double()
            found[step, f"transformer.h.{index}", "grad"] = outputs[block].grad.double()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", type=Path, default="probes.toml", help="the agent's config")
    parser.add_argument("--store", default="runs", help="the config's store")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--layers", type=int, default=4)
    arguments = parser.parse_args()
    if not arguments.config.is_file():
        parser.error(f"{arguments.config} does not exist; pass the agent's config with --config")

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 64, "n_head": 4}
    # Without dropout, so that the two devices' random numbers do not matter.
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    unused = {"bos_token_id": None, "eos_token_id": None, "use_cache": False}
    eager = GPT2LMHeadModel(GPT2Config(n_layer=arguments.layers, **sizes, **dropout, **unused))
    lazy = copy.deepcopy(eager).to("xla")
    lazy.lm_head.weight = lazy.transformer.wte.weight  # moving to XLA unties shared weights

    run = f"xla-explain-{time.time_ns()}"
    adapters.attach(lazy, run=run, required=True)
    original = arguments.config.read_text()
    try:
        train_lazily(lazy, arguments.steps, arguments.config)
    finally:
        adapters.detach()
        arguments.config.write_text(original)

    rows = open_store(arguments.store).query("SELECT * FROM stats", run=run).to_pylist()
    expected, gap = train_eagerly(eager, arguments.steps), 0.0
    for row in rows:
        x = expected[row["step"], row["site"], row["tensor"]]
        figures = {"min": x.min(), "max": x.max(), "mean": x.mean(), "std": x.std(correction=0)}
        gap = max(gap, *(float(abs(row[key] - v) / x.std()) for key, v in figures.items()))
    print(f"--- {len(rows)} rows are within {gap:.1e} standard deviations of eager PyTorch")
    if not rows or not gap < 1e-3:
        raise SystemExit("the statistics do not match")


if __name__ == "__main__":
    main()
