"""What the two-rank programs share: a model, its data, and a plain PyTorch run to compare with."""

import pickle
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import distributed, nn

from debug_agent import adapters

STEPS = 14  # the checks of the loop have all spoken by then
BATCH = 8
CLIP = 1e-3


class Model(nn.Module):
    """Its sizes are odd, so that flat shards end in the middle of a row."""

    def __init__(self, hidden=7):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3)

    def forward(self, x, labels=None):
        y = self.down(self.act(self.up(x)))
        return y if labels is None else {"loss": loss_of(y)}


def loss_of(output, _target=None):
    return (output.float() - 1).square().mean()


def batch(step):
    return torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step))


def own_batch(step):
    return batch(step).chunk(distributed.get_world_size())[distributed.get_rank()]


def adam(model, **options):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == wide]} for wide in (True, False)]
    return torch.optim.AdamW([g for g in groups if g["params"]], 0.01, weight_decay=0, **options)


def unsharded(model):
    """Each tensor of the first steps, by (step, site, kind, path). No debug-agent is involved."""
    seen, optimizer = {}, adam(model)

    def keep(site, kind, path, tensor):
        seen[step, site, kind, path] = tensor.detach().clone().numpy()

    def keep_output(module, _inputs, output):
        keep(names[module], "output", "", output)
        if output.requires_grad:
            output.register_hook(lambda gradient: keep(names[module], "grad", "", gradient))

    names = {m: name for name, m in model.named_modules() if type(m).__name__ == "Linear"}
    for module in names:
        module.register_forward_hook(keep_output)
    weights = [(*name.rsplit(".", 1), weight) for name, weight in model.named_parameters()]
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model(batch(step))).backward()
        before = [weight.detach().clone() for _, _, weight in weights]
        optimizer.step()
        for (site, path, weight), old in zip(weights, before, strict=True):
            keep(site, "weight", path, old)
            if weight.requires_grad:
                keep(site, "weight_grad", path, weight.grad)
                keep(site, "unclipped_grad", path, weight.grad)
                keep(site, "update", path, weight - old)
                for key in ("exp_avg", "exp_avg_sq"):
                    keep(site, "optimizer_state", f"{path}.{key}", optimizer.state[weight][key])
    return seen


@contextmanager
def run(name, twin):
    """Stands for one `debug-agent run`. `twin` is a model that starts as the sharded one does."""
    Path(f"{name}.{distributed.get_rank()}.pickle").write_bytes(pickle.dumps(unsharded(twin)))
    adapters.attach(run=name, required=True)
    yield
    adapters.flush()
    adapters.detach()
    distributed.barrier()
