"""PyTorch models to measure on, each with a forward and backward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Workload:
    title: str
    model: nn.Module
    loss: Callable[[], torch.Tensor]

    def step(self) -> None:
        self.model.zero_grad()
        self.loss().backward()


def distilgpt2() -> Workload:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    title = "distilgpt2, batch 2x128, forward and backward"
    return Workload(title, model, lambda: model(tokens, labels=tokens).loss)


def resnet50() -> Workload:
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images, labels = torch.randn(4, 3, 224, 224), torch.arange(4)
    title = "ResNet-50, batch 4x3x224x224, forward and backward"
    return Workload(title, model.train(), lambda: model(images, labels=labels).loss)


def tiny_modules() -> Workload:
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(500) for layer in (nn.Linear(16, 16), nn.Tanh())))
    x = torch.randn(8, 16)
    return Workload("1,000 tiny modules, forward and backward", model, lambda: model(x).sum())
