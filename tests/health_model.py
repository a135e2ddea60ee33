"""A small model that has every health figure, and the same figures by plain float64 arithmetic."""

import numpy as np
import torch
from torch import nn

EXPERTS = 8
PROBES = """
    [probe.health]
    match = "**"
    tensors = ["unclipped_grad", "update", "weight", "unit_peaks", "attention_logits"]

    [probe.distributions]
    match = "**"
    actions = ["histogram"]
    tensors = ["output", "grad"]
"""
SITES = {
    "grad_norm": "up",
    "update_ratio": "up",
    "dead_share": "relu",
    "underflow_share": "up",
    "attention_logit": "attention",
    "expert_imbalance": "router",
}
"""Where each figure is checked."""
RULES = "".join(
    f'[rule.{name}]\nwhen = "threshold"\nstat = "{name}"\nmatch = "{site}"\nabove = -1\n'
    "cooldown = 0\nlimit = 100\nlookback = 0\n"
    for name, site in SITES.items()
)
"""They fire at every step, and so report their figures."""


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]


class Router(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits.topk(2).indices


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.relu, self.attention = nn.Linear(6, 15), nn.ReLU(), Attention()
        self.router = Router(15, EXPERTS)
        with torch.no_grad():
            self.up.bias[:4] = -50  # dead units
            self.router.bias[-3:] = -50  # the last experts are never chosen
        self.seen = []

    def forward(self, x):
        up = self.up(x)
        up.retain_grad()
        logits, chosen = self.router(self.attention(hidden := self.relu(up)))
        self.seen.append((up, hidden, chosen))
        # Some rows count for so little that their gradients would underflow.
        return (logits.square().mean((1, 2)) * torch.logspace(0, -9, len(x))).sum()


def train(model, batches, called=None, whole=lambda tensor: tensor):
    """Each step has two micro-batches. Returns each figure's value at its site, for each step, with
    `load` and `underflow` as the counts behind two of them."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    expected = []

    def flat(tensors):
        return np.concatenate([wide(whole(tensor)).ravel() for tensor in tensors])

    for pair in batches:
        model.seen.clear()
        before = flat(model.up.parameters())
        for x in pair:
            (called or model)(x).backward()
        gradient = flat(weight.grad for weight in model.up.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        change = flat(model.up.parameters()) - before
        ups, hiddens, choices = zip(*model.seen, strict=True)
        grads = np.concatenate([wide(up.grad).ravel() for up in ups])
        underflow = np.array([((grads != 0) & (grads.astype("f2") == 0)).sum(), (grads != 0).sum()])
        load = np.bincount(torch.cat(choices).ravel(), minlength=EXPERTS)
        logits = [np.tril(wide(h) @ wide(h).swapaxes(1, 2)) / np.sqrt(15) for h in hiddens]
        figures = {
            "grad_norm": np.linalg.norm(gradient),
            "update_ratio": np.linalg.norm(change) / np.linalg.norm(before),
            "dead_share": np.mean([(wide(h) == 0).all((0, 1)) for h in hiddens]),
            "underflow_share": underflow[0] / underflow[1],
            "attention_logit": np.max(logits),
            "expert_imbalance": load.max() / load.mean(),
        }
        expected.append(figures | {"load": load.tolist(), "underflow": underflow.tolist()})
    return expected


def batches(seed, steps=3):
    return torch.randn(steps, 2, 8, 5, 6, generator=torch.Generator().manual_seed(seed))


def wide(tensor):
    return tensor.detach().double().numpy()
