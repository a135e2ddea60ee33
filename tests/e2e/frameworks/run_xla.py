import torch
import torch_xla
from torch_model import Net
from weights import BATCHES, runs

from debug_agent import adapters

for run, weights in runs():
    adapters.attach(model := Net(weights).to(torch_xla.device()), run=run, required=True)
    for batch in BATCHES:
        logits = model(torch.from_numpy(batch).to(torch_xla.device()))
        torch_xla.sync()
    adapters.detach()
