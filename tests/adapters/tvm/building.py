"""Small Relax models, and their answers in NumPy."""

import inspect

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent import adapters

CHANCE = np.random.default_rng(0)
X = CHANCE.normal(size=(3, 4)).astype("float32")
UP = CHANCE.normal(size=(8, 4)).astype("float32")
DOWN = CHANCE.normal(size=(2, 8)).astype("float32")
RAISED = X.astype("float64") @ UP.T
HIDDEN = np.maximum(RAISED, 0)
RESULT = HIDDEN @ DOWN.T

EVERYTHING = '[probe.all]\nmatch = "**"\nactions = ["stats", "dump"]'


class Mlp(nn.Module):
    """`look` is called with the hidden layer."""

    def __init__(self, look=lambda hidden: None):
        self.up = nn.Linear(4, 8, bias=False)
        self.down = nn.Linear(8, 2, bias=False)
        self.look = look

    def forward(self, x):
        hidden = nn.relu(self.up(x))
        self.look(hidden)
        return self.down(hidden)


def inspected():
    return Mlp(lambda hidden: adapters.inspect(hidden, "hidden"))


def export(model, rows=3, **options):
    spec = {"forward": {"x": nn.spec.Tensor([rows, 4], "float32")}}
    return model.export_tvm(spec, **options)[0]


def fused(mod):
    return relax.get_pipeline("zero")(mod)


def machine(mod, **options):
    relax.analysis.well_formed(mod)
    return relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu(), **options)


def tensors(*arrays):
    return [tvm.runtime.tensor(np.asarray(array)) for array in arrays]


def forward(vm, x=X):
    return vm["forward"](*tensors(x, UP, DOWN)).numpy()


def forward_with_effects(vm, x=X):
    effects = vm["_initialize_effect"]()
    return vm["forward"](*tensors(x), *effects, *tensors(UP, DOWN))[0].numpy()


def instructions(vm, run):
    """The name of each function that the VM calls during `run`, by TVM's own instrument."""
    names = []
    vm.set_instrument(lambda _f, name, before, *_: names.append(str(name)) if before else None)
    run()
    return names


def kernels(vm, run):
    return [name for name in instructions(vm, run) if "." not in name]


def line_of(thing, text):
    lines, first = inspect.getsourcelines(thing)
    number = first + next(i for i, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(thing)}:{number}"


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
