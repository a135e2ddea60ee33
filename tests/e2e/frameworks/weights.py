"""The weights and the input that every framework's program runs, in PyTorch's layout.

Each program is given a name and a layer. It records two runs: NAME, and NAME-altered, in which that
layer's weight is a little off.
"""

import sys

import numpy as np

WIDTH, HIDDEN, CLASSES, STEPS = 8, 16, 4, 2
BLOCKS = ("first", "second")
SHAPES = {
    **{f"{block}.norm": (WIDTH,) for block in BLOCKS},
    **{f"{block}.up": (HIDDEN, WIDTH) for block in BLOCKS},
    **{f"{block}.down": (WIDTH, HIDDEN) for block in BLOCKS},
    "head": (CLASSES, WIDTH),
}
BATCHES = np.random.default_rng(1).normal(size=(STEPS, 5, WIDTH)).astype("float32")


def weights(altered=None):
    chance, made = np.random.default_rng(0), {}
    for layer, shape in SHAPES.items():
        factor = 1.001 if layer == altered else 1
        made[f"{layer}.weight"] = (chance.normal(0, 0.4, shape) * factor).astype("float32")
        made[f"{layer}.bias"] = chance.normal(0, 0.1, shape[0]).astype("float32")
    return made


def runs():
    name, layer = sys.argv[1:]
    return [(name, weights()), (f"{name}-altered", weights(layer))]
