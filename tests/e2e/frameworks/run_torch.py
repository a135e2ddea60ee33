import torch
from torch_model import Net
from weights import BATCHES, runs

from debug_agent import adapters

for run, weights in runs():
    adapters.attach(model := Net(weights), run=run, required=True)
    for batch in BATCHES:
        model(torch.from_numpy(batch))
    adapters.detach()
