"""The kernel and a GPT-2 step on a GPU. `make gpu` runs it; `make bench` does not.

BENCH_QUICK=1 with the argument `cpu` shows on any machine that the eager part runs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.measure import QUICK, Step, Variant, compare, watching
from benchmarks.peers.with_hooks import hand_written_hooks
from benchmarks.peers.with_nvdlfw import Nvdlfw
from benchmarks.workloads import Workload
from debug_agent import adapters
from debug_agent.doctor.checks import compare as compare_with_float64
from debug_agent.doctor.with_torch import capturing_graph
from tests.harness import Watch

DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else "cuda")
SHUT, OPEN = "gates shut", "statistics on each block's output and gradient"
ARMED = '[compile]\narm = "transformer.h.*"\n'
CONFIGS = {
    SHUT: ARMED,
    OPEN: ARMED + '[probe.blocks]\nmatch = "transformer.h.*"\ntensors = ["output", "grad"]',
}
STEPS = 2 if QUICK else 20


def many(step: Step) -> Step:
    """Many steps and one wait, so that the host runs ahead as it does in training."""

    def run() -> None:
        for _ in range(STEPS):
            step()
            adapters.step()
        torch.get_device_module(DEVICE).synchronize()

    return run


def kernel(watch: Watch, dtype: torch.dtype) -> None:
    tensor = torch.randn((1 if QUICK else 256) * 2**20 // dtype.itemsize, device=DEVICE).to(dtype)
    watch('[probe.x]\nmatch = "x"')
    variants = {"torch.sum": tensor.sum, "the kernel": partial(adapters.inspect, tensor, "x")}
    ready: dict[str, Variant] = {
        name: partial(nullcontext, many(lambda f=f: [f() for _ in range(10)]))
        for name, f in variants.items()
    }
    compare(f"{tensor.nbytes >> 20} MiB of {dtype}", ready, calls=1, targets={"the kernel": 1.25})
    compare_with_float64(watch.stats()[-1], tensor.cpu().double().numpy())
    adapters.detach()


def gpt2() -> Workload:
    torch.manual_seed(0)
    small = {"n_layer": 2, "n_embd": 24, "vocab_size": 99} if QUICK else {}
    config = transformers.GPT2Config(use_cache=False, **small)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE, torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (2, 8) if QUICK else (8, 1024), device=DEVICE)

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        logits = model(tokens).logits[:, :-1].flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())

    return Workload("GPT-2 in bfloat16, batch 8x1024", model, loss, [tokens, tokens])


def eager(work: Workload) -> Step:
    return work.step


def compiled(work: Workload, mode: str = "default") -> Step:
    def forward(tokens: Tensor) -> Tensor:
        return work.loss(work.model, tokens)

    # Dynamo keeps graphs by code object, and would give the bare model the probed one's.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(work)}")
    loss = torch.compile(forward, mode=mode)
    return lambda: (work.model.zero_grad(), loss(work.batches[0]).backward())


def captured(work: Workload) -> Step:
    for _ in range(3):
        work.step()
    with capturing_graph() as graph:
        work.step()
    return graph.replay


def training(watch: Watch, title: str, build: Callable[[Workload], Step], peers: bool) -> None:
    """The probed model is built once, and only edits open and shut its gates."""
    adapters.detach()
    bare, probed = gpt2(), gpt2()
    watch(ARMED, probed.model)
    steps = {"bare": many(build(bare)), "probed": many(build(probed))}

    @contextmanager
    def edited(config: str, step: Step) -> Iterator[Step]:
        watch.edit(config)
        adapters.step()
        yield step
        assert watch.status()["dropped"] == 0

    @contextmanager
    def peer(watching: Callable[[Workload], object]) -> Iterator[Step]:
        with ExitStack() as stack:
            stack.enter_context(edited("", steps["bare"]))
            yield many(stack.enter_context(watching(bare)))

    variants: dict[str, Variant] = {"bare": partial(edited, "", steps["bare"])}
    variants |= {name: partial(edited, own, steps["probed"]) for name, own in CONFIGS.items()}
    if peers:
        blocks, nvdlfw = bare.model.transformer.h, Nvdlfw()
        variants["hand-written hooks"] = partial(peer, partial(hand_written_hooks, only=blocks))
        with_nvdlfw = partial(nvdlfw.watching, tensors=[], only=blocks)
        variants["nvdlfw-inspect"] = partial(peer, with_nvdlfw)
    compare(f"{bare.title}, {title}", variants, calls=1, targets={SHUT: 1.01, OPEN: 1.03})
    assert watch.values("SELECT count(*) FROM stats")[0] > 0


def main() -> None:
    with watching() as watch:
        for dtype in (torch.float32, torch.bfloat16):
            kernel(watch, dtype)
        training(watch, "eager", eager, peers=True)
        if DEVICE.type == "cuda":
            training(watch, "compiled", compiled, peers=False)
            training(watch, "reduce-overhead", partial(compiled, mode="reduce-overhead"), False)
            training(watch, "torch.cuda.graph", captured, peers=False)


if __name__ == "__main__":
    main()
