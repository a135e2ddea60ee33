"""What `debug-agent run` costs with no config: whole training steps, with AdamW."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from benchmarks import workloads
from benchmarks.measure import Step, Variant, compare, watching
from debug_agent import adapters
from debug_agent.agent import presets

DEFAULT = "the default config"
START_UP_STEPS = 6
"""In its first and fifth update, `training_loop` reads every weight."""


def main() -> None:
    work = workloads.distilgpt2()
    optimizer = torch.optim.AdamW(work.model.parameters(), 1e-6)

    def step() -> None:
        work.step()
        optimizer.step()

    with watching() as watch:

        @contextmanager
        def attached() -> Iterator[Step]:
            watch(presets.DEFAULT, work.model, run="bench")
            for _ in range(START_UP_STEPS):
                work.rehearse(step)
            assert adapters.flush()
            yield step
            assert watch.status()["dropped"] == 0
            adapters.detach()

        step()
        variants: dict[str, Variant] = {"bare": partial(nullcontext, step), DEFAULT: attached}
        title = f"{work.title}, and AdamW"
        compare(title, variants, rounds=12, calls=4, warm_up=None, targets={DEFAULT: 1.05})


if __name__ == "__main__":
    main()
