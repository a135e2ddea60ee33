"""PyTorch models to measure on, each with a forward and backward pass."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    title: str
    model: nn.Module
    loss: Callable[[nn.Module, Tensor], Tensor]
    batches: list[Tensor]
    """The one that is measured, then a small one."""

    def step(self) -> None:
        self.model.zero_grad()
        self.loss(self.model, self.batches[0]).backward()

    def rehearse(self, step: Callable[[], object]) -> None:
        """Gets a tool past its first step on the small batch, which leaves time for more rounds."""
        self.batches.reverse()
        step()
        self.batches.reverse()

    def twin(self) -> "Workload":
        """Other modules, on the same weights and batches."""
        shared = {id(parameter): parameter for parameter in self.model.parameters()}
        return replace(self, model=copy.deepcopy(self.model, shared))


def distilgpt2() -> Workload:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return Workload(
        "distilgpt2, batch 2x128, forward and backward",
        model,
        lambda model, tokens: model(tokens, labels=tokens).loss,
        [torch.randint(model.config.vocab_size, shape) for shape in ((2, 128), (1, 2))],
    )


def resnet50() -> Workload:
    torch.manual_seed(0)
    return Workload(
        "ResNet-50, batch 4x3x224x224, forward and backward",
        transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
        lambda model, images: model(images, labels=torch.arange(4)).loss,
        [torch.randn(4, 3, side, side) for side in (224, 32)],
    )


def tiny_modules(count: int = 1000) -> Workload:
    torch.manual_seed(0)
    pairs = ((nn.Linear(16, 16), nn.Tanh()) for _ in range(count // 2))
    return Workload(
        f"{count:,} tiny modules, forward and backward",
        nn.Sequential(*(layer for pair in pairs for layer in pair)),
        lambda model, x: model(x).sum(),
        [torch.randn(8, 16)] * 2,
    )
