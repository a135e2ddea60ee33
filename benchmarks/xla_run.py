"""A whole small torch_xla program: python -m benchmarks.xla_run MODEL [watched]."""

import sys
from collections.abc import Callable

import torch
import torch_xla
from torch import Tensor, nn
from torch_xla.debug import metrics

Loss = Callable[[], Tensor]


def denoiser() -> tuple[torch.optim.Optimizer, Loss, int]:
    """So short a run that start-up is most of it."""
    model = nn.Linear(32, 32).to("xla")

    def loss() -> Tensor:
        clean, dropped = torch.randn(32, 32).to("xla"), (torch.rand(32, 32) < 0.3).to("xla")
        return nn.functional.mse_loss(model(torch.where(dropped, 0.0, clean)), clean)

    return torch.optim.SGD(model.parameters(), lr=0.1), loss, 10


def encoder() -> tuple[torch.optim.Optimizer, Loss, int]:
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(100, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 100)
    ).to("xla")

    def loss() -> Tensor:
        tokens = torch.randint(100, (8, 16)).to("xla")
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return torch.optim.AdamW(model.parameters(), lr=1e-3), loss, 60


def main() -> None:
    if "watched" in sys.argv:
        from debug_agent import adapters

        adapters.attach(required=True)
    torch.manual_seed(0)
    optimizer, compute_loss, steps = {"denoiser": denoiser, "encoder": encoder}[sys.argv[1]]()
    for _ in range(steps):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
    last = loss.item()
    torch_xla.core.xla_model.wait_device_ops()  # an execution is counted only once it has ended
    counts = [metrics.metric_data(name)[0] for name in ("CompileTime", "ExecuteTime")]
    print(last.hex(), *counts)


if __name__ == "__main__":
    main()
