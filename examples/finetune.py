"""Fine-tunes distilgpt2 on the Python language reference, which every Python installation carries.

Run it alone, under torchrun, or with --xla. It knows nothing of debug-agent, and has a bug for the
demo to find: now and then the loss is NaN, and its gradients are thrown away.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn

BATCH, LENGTH = 2, 64


class Mixture(nn.Module):
    """Adds to each token's embedding a mixture of learnt vectors."""

    def __init__(self, width: int, choices: int = 8) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, choices, bias=False), nn.ReLU())
        self.vectors = nn.Parameter(torch.randn(choices, width) / 100)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.gate(x)
        shares = scores / scores.sum(dim=-1, keepdim=True)
        return x + shares @ self.vectors


def load(name: str) -> tuple[nn.Module, torch.Tensor]:
    text = "\n".join(topics.values())[:200_000]
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    except OSError:
        print(
            f"{name} cannot be downloaded: using its architecture with random weights", flush=True
        )
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        tokens = list(text.encode())
    model.transformer.drop = Mixture(model.config.n_embd)  # in place of the embeddings' dropout
    return model.train(), torch.tensor(tokens)


def batches(tokens: torch.Tensor, rank: int) -> Iterator[torch.Tensor]:
    chance = torch.Generator().manual_seed(rank)
    while True:
        starts = torch.randint(len(tokens) - LENGTH, [BATCH], generator=chance)
        yield torch.stack([tokens[start : start + LENGTH] for start in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--until", type=Path, help="stop early once this file exists")
    parser.add_argument("--xla", action="store_true")
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, tokens = load(options.model)
    device, rank, distributed = "cpu", 0, "RANK" in os.environ
    if options.xla:
        import torch_xla

        model = model.to(device := "xla")
    elif distributed:
        torch.distributed.init_process_group("gloo")
        model, rank = nn.parallel.DistributedDataParallel(model), torch.distributed.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    for step, batch in zip(range(options.steps), batches(tokens, rank), strict=False):
        batch = batch.to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_(0)
        optimizer.step()
        optimizer.zero_grad()
        if options.xla:
            torch_xla.sync()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        finished = torch.tensor(int(options.until is not None and options.until.exists()))
        if distributed:
            torch.distributed.broadcast(finished, src=0)
        if finished:
            break
    if distributed:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
