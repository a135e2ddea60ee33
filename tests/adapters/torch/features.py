"""A program that uses a wide range of PyTorch, and prints every bit and graph that it gets.

Given an argument, it attaches first. Each feature has a step of its own.
"""

import copy
import hashlib
import io
import json
import pickle
import sys
import warnings
from contextlib import suppress

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils import checkpoint, flop_counter

from debug_agent import adapters

FEATURES = {}


def feature(*variants):
    def register(function):
        for variant in variants or [None]:
            name = function.__name__ if variant is None else f"{function.__name__} {variant}"
            FEATURES[name] = function if variant is None else lambda v=variant: function(v)

    return register


def used(model, *inputs, **options):
    """After one call, a model carries our hooks."""
    model(*inputs, **options)
    return model


def mlp():
    layers = nn.Linear(4, 6), nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, 2), nn.Tanh()
    x = torch.randn(2, 3, 4)
    return used(nn.Sequential(*layers), x), x


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, **options)


def gradients(model, output):
    output.square().sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]


class Annotated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()[0]

    def forward(self, x):
        with adapters.scope("block"):
            return adapters.inspect(self.inner(x), "hidden") * 2


@feature("no_grad", "inference_mode", "enable_grad")
def fused_encoder_with_a_bias(mode):
    model, x, bias = (
        nn.TransformerEncoder(encoder_layer(), 2),
        torch.randn(4, 5, 8),
        torch.randn(5, 5),
    )
    trained = gradients(model, model(x, mask=bias))
    with getattr(torch, mode)():
        return trained, model.eval()(x, mask=bias)


@feature()
def fused_encoder_with_padding():
    model, x = nn.TransformerEncoder(encoder_layer(), 2).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        return model(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[3], [5]]))


@feature()
def fused_layer_alone_frozen_and_with_a_hook_of_the_programs():
    layer, x = encoder_layer(norm_first=True).eval().requires_grad_(False), torch.randn(4, 5, 8)
    outputs = [layer(x, bias := torch.randn(5, 5))]
    with layer.linear1.register_forward_hook(lambda _module, _args, output: output * 2):
        outputs.append(layer(x, bias))
    return outputs, layer(x, bias), len(list(layer.modules()))


@feature()
def fused_attention_and_a_whole_transformer():
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(4, 5, 8)
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    with torch.no_grad():
        return attention(x, x, x), model(x, x)


@feature("LSTM", "GRU")
def recurrent(kind):
    model = getattr(nn, kind)(4, 3)
    return gradients(model, model(torch.randn(3, 2, 4))[0])


@feature()
def convolution_under_autocast():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2))
    x = torch.randn(2, 2, 6, 6).to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        output = model(x)
    return gradients(model, output), output.stride(), model.state_dict()


@feature()
def sparse_gradients():
    model = nn.Embedding(5, 3, sparse=True)
    model(torch.tensor([1, 1, 4])).sum().backward()
    torch.optim.SparseAdam(model.parameters()).step()
    return model.weight


@feature()
def random_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.RReLU())
    return gradients(model, model(torch.randn(3, 4))), torch.get_rng_state()


@feature(False, True)
def export(strict):
    x = torch.randn(2, 3, 4)
    program = torch.export.export(used(Annotated(), x).inner, (x,), strict=strict)
    return program.graph_module.code, program.module()(x)


@feature()
def symbolic_trace():
    traced = fx.symbolic_trace(used(Annotated(), x := torch.randn(2, 3, 4)))
    return traced.code, traced(x)


@feature("real", "fake", "pre_dispatch")
def make_fx_of_both_passes(mode):
    model = used(Annotated(), x := torch.randn(2, 3, 4))

    def both(weights, x):
        loss = torch.func.functional_call(model, weights, (x,)).sum()
        return torch.autograd.grad(loss, list(weights.values()))

    options = {"pre_dispatch": True} if mode == "pre_dispatch" else {"tracing_mode": mode}
    return make_fx(both, **options)(dict(model.named_parameters()), x).code


if hasattr(torch.jit, "script"):  # newer PyTorch has no TorchScript

    @feature("script", "trace")
    def torchscript(how):
        model, x = mlp()
        made = torch.jit.script(model) if how == "script" else torch.jit.trace(model, x)
        torch.jit.save(made, saved := io.BytesIO())
        loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
        nodes = [node.kind() for node in made.inlined_graph.nodes()]
        holder = nn.Sequential(made, nn.Tanh())
        return (
            nodes,
            gradients(made, made(x)),
            loaded(x),
            torch.jit.freeze(made.eval())(x),
            holder(x),
        )

    @feature()
    def torchscript_of_a_fused_layer():
        layer = used(encoder_layer(), x := torch.randn(4, 5, 8)).eval()
        with torch.no_grad():
            return torch.jit.script(layer)(x), torch.jit.trace(layer, x, check_trace=False)(x)

    @feature()
    def onnx_graph():
        """As far as the TorchScript exporter gets without the package onnx, which writes files."""
        from torch.onnx._internal.torchscript_exporter.utils import _model_to_graph

        model, x = mlp()
        return [node.kind() for node in _model_to_graph(model, (x,))[0].nodes()]


@feature()
def compiled_fused_layer():
    graphs, layer = [], used(encoder_layer(), x := torch.randn(4, 5, 8)).eval()

    def backend(graph, _inputs):
        graphs.append("_transformer_encoder_layer_fwd" in graph.code)
        return graph

    with torch.no_grad():
        return torch.compile(layer, backend=backend)(x), graphs


@feature("jacrev", "jacfwd", "hessian", "vmap", "functionalize")
def func(transform):
    model, x = mlp()
    return getattr(torch.func, transform)(lambda x: model(x).sum(0))(x)


@feature()
def func_per_sample_gradients_and_ensembles():
    (model, x), other = mlp(), mlp()[0]

    def loss(weights, x):
        return torch.func.functional_call(model, weights, (x,)).sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return each, torch.vmap(loss, (0, None))(torch.func.stack_module_state([model, other])[0], x)


@feature("reverse-mode", "forward-mode")
def vectorized_jacobian(strategy):
    model, x = mlp()
    return functional.jacobian(model, x, vectorize=True, strategy=strategy)


@feature()
def forward_mode():
    model, x = mlp()
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


@feature()
def double_backward():
    model, x = mlp()
    (first,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return gradients(model, first), x.grad


@feature("reentrant", "not reentrant", "selective")
def checkpointing(kind):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), torch.randn(3, 4)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.aten.addmm.default]
        options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(saved)
    return gradients(model, checkpoint.checkpoint(model, x.requires_grad_(), **options)), x.grad


@feature()
def parametrizations_and_pruning():
    model, x = mlp()
    parametrizations.spectral_norm(model[0])  # which iterates at each reading of the weight
    parametrizations.weight_norm(model[3])
    prune.l1_unstructured(model[2], "weight", 2)
    results = [gradients(model, model(x)) for _ in range(2)]
    parametrize.remove_parametrizations(model[0], "weight")
    return results, model(x), model.state_dict(), prune.is_pruned(model[0])


@feature()
def lazy_modules():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    return [gradients(model, model(torch.randn(4, 5))) for _ in range(2)], repr(model)


@feature()
def meta_and_fake_modules():
    with torch.device("meta"):
        model, x = mlp()
        shapes = [gradients(model, model(x))[0].shape]
    with FakeTensorMode():
        fake, x = mlp()
        shapes.append(gradients(fake, fake(x))[0].shape)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter)
    return shapes, model(torch.ones(4))


@feature()
def copies_and_pickles():
    model, x = mlp()
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    return [twin(x) for twin in twins], len(pickle.dumps(model[1])), sorted(vars(model))


@feature()
def the_programs_own_hooks_and_modes():
    (model, x), seen = mlp(), []
    model[3].register_full_backward_hook(lambda _module, _in, out: seen.append(out))
    model[2].register_forward_pre_hook(lambda _module, args: args[0] + 1)
    with flop_counter.FlopCounterMode(display=False) as counter:
        result = gradients(model, model(x))
    return result, seen, counter.get_total_flops()


@feature()
def optimizers_and_loss_scaling():
    (model, x), scaler = mlp(), torch.amp.GradScaler("cpu")
    scaler.scale(model(x).sum()).backward()
    scaler.step(torch.optim.AdamW(model.parameters(), fused=True))
    torch.optim.LBFGS(model.parameters(), max_iter=2).step(
        lambda: gradients(model, model(x))[0].sum()
    )
    return model.state_dict()


@feature()
def an_error_of_the_programs():
    with suppress(RuntimeError):
        return mlp()[0](torch.ones(7))
    return torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()


def exact(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        digest, node = hashlib.sha256(data).hexdigest()[:16], type(value.grad_fn).__name__
        return f"{value.dtype} {list(value.shape)} {digest} {node}"
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    return [exact(item) for item in value] if isinstance(value, list | tuple) else value


def main():
    if sys.argv[1:]:
        adapters.attach(required=True)
    for number, (name, run) in enumerate(FEATURES.items()):
        adapters.step(number)
        torch.manual_seed(0)
        print(name, file=sys.stderr, flush=True)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("default")
            result = exact(run())
        print(json.dumps([name, result, sorted({str(w.message) for w in warned})]), flush=True)
    sys.exit(7)


if __name__ == "__main__":
    main()
