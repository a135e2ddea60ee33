"""The training thread's time for the same work, at the usual and at ten times the usual number of
sites, steps and edits. Only an edit's new probe has more to do: it is matched against each site."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from benchmarks.measure import QUICK, Step, compare, watching
from debug_agent import adapters
from tests.harness import Watch

SITES, STEPS, EDITS = (10, 10, 1) if QUICK else (1000, 1000, 10)
HEAD = '[probe.head]\nmatch = "0"\ntensors = ["output", "grad"]\n[step]\nsource = "user"\n'
X = torch.ones(2)

Case = Callable[[Watch, int], Step]


def model_with(idle: int) -> nn.Module:
    """Its idle modules are sites, but never run."""
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].idle = nn.ModuleList(nn.Identity() for _ in range(idle))
    return model


def train(model: nn.Module) -> None:
    nn.MSELoss()(model(X), X).backward()
    adapters.step()


def probes(count: int) -> str:
    return HEAD + "".join(f'[probe.p{n}]\nmatch = "nothing{n}"\n' for n in range(count))


def beside_idle_sites(watch: Watch, scale: int) -> Step:
    watch(HEAD, run="bench")
    return partial(train, model_with(SITES * scale))


def after_steps_with_new_sites(watch: Watch, scale: int) -> Step:
    def step() -> None:
        adapters.inspect(X, f"batch{next(numbers)}")
        adapters.step()

    numbers = itertools.count()
    watch('[probe.p]\nmatch = "**"\nevery = 10\n[probe.typo]\nmatch = "typo"', run="bench")
    for _ in range(STEPS * scale):
        step()
    return step


def after_edits(watch: Watch, scale: int) -> Step:
    watch(HEAD, run="bench")
    step = partial(train, model_with(SITES))
    for number in range(EDITS * scale):
        watch.edit(f'{HEAD}[probe.edit{number}]\nmatch = "0.idle.{number}"')
        step()
    return step


def applying_an_edit(sites: int, earlier: int, watch: Watch) -> Step:
    watch(probes(earlier), model := model_with(sites), run="bench")
    train(model)
    watch.edit(probes(earlier + 1))
    return lambda _keep=model: adapters.step()  # type: ignore[misc]


def edit_beside_probes(watch: Watch, scale: int) -> Step:
    return applying_an_edit(SITES, EDITS * scale, watch)


def edit_beside_sites(watch: Watch, scale: int) -> Step:
    return applying_an_edit(SITES * scale, EDITS, watch)


@contextmanager
def prepared(watch: Watch, case: Case, scale: int, warm_up: int) -> Iterator[Step]:
    step = case(watch, scale)
    for _ in range(warm_up):
        step()
    assert adapters.flush()
    yield step
    adapters.detach()


def measure(watch: Watch, title: str, case: Case, rounds: int, calls: int, target: float) -> None:
    scales = {"usual": 1, "ten times": 10}
    warm_up = 0 if calls == 1 else 3
    variants = {n: partial(prepared, watch, case, scale, warm_up) for n, scale in scales.items()}
    compare(
        title, variants, rounds=rounds, calls=calls, warm_up=None, targets={"ten times": target}
    )


def main() -> None:
    with watching() as watch:
        run = partial(measure, watch)
        run(f"A step with a new loss module, beside {SITES} sites", beside_idle_sites, 5, 200, 1.25)
        run(f"A step with a new site, after {STEPS} such", after_steps_with_new_sites, 5, 500, 1.25)
        run(f"A step after {EDITS} edits", after_edits, 2, 200, 1.25)
        run(f"Applying one more probe to {EDITS}", edit_beside_probes, 5, 1, 1.5)
        run(f"Applying one more probe, beside {SITES} sites", edit_beside_sites, 5, 1, 12)


if __name__ == "__main__":
    main()
