"""Backends that are eager PyTorch with a known fault. They compile at once."""

import torch

aten = torch.ops.aten


def eager(module, inputs):
    return module


def altering(target, change, when=lambda node: True):
    """`change(result, node)` replaces what the op gives."""

    class Altered(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            return change(result, node) if node.target is target and when(node) else result

    return lambda module, inputs: Altered(module).run


def skewed(module, inputs):
    print("a compiler's chatter")
    return altering(aten.atan.default, lambda y, _: y * 1.01)(module, inputs)


def broken(module, inputs):
    raise OSError("no C++ compiler")
