import torch
from torch import nn
from weights import CLASSES, HIDDEN, WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.head(self.second(self.first(x)))
