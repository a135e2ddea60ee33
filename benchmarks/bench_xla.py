"""A torch_xla training step of distilgpt2's architecture, with and without probes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

os.environ.setdefault("PJRT_DEVICE", "CPU")

import torch
import torch_xla
from transformers import GPT2Config, GPT2Model

from benchmarks.measure import QUICK, compare, watching
from debug_agent import adapters

STATISTICS = "statistics on every block"
CONFIGS = {
    "not attached": None,
    "attached, no probe": "",
    STATISTICS: '[probe.p]\nmatch = "h.*"\ntensors = ["output", "grad"]',
    "names on every module": '[probe.p]\nmatch = "**"\nactions = ["name"]',
    "[explain]": '[explain]\nexecutions = true\ncompilations = true\nprint_ranks = "1"',
}


def main() -> None:
    torch.manual_seed(0)
    # A small vocabulary and no head: the blocks, which are probed, then take the whole step.
    width, layers = (48, 1) if QUICK else (768, 6)
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    model = GPT2Model(GPT2Config(n_layer=layers, n_embd=width, use_cache=False, **tokens))
    model = model.eval().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randint(256, (2, 64)).to("xla")

    def step() -> None:
        model(batch).last_hidden_state.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)

    with watching() as watch:

        @contextmanager
        def variant(config: str | None) -> Iterator[Callable[[], None]]:
            if config is not None:
                watch(config, model)
            yield step
            if config == CONFIGS[STATISTICS]:
                assert watch.probe("p")["dropped"] == 0 < len(watch.stats())
            adapters.detach()

        compare(
            f"torch_xla: GPT-2, {layers} blocks of width {width}, batch 2x64, one training step",
            {name: partial(variant, config) for name, config in CONFIGS.items()},
            rounds=15,
            calls=2,
            warm_up=lambda step: (step(), step()),  # the first step lists sites, or compiles
            targets={STATISTICS: 1.10},
        )


if __name__ == "__main__":
    main()
