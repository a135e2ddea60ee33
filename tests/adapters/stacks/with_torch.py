"""FSDP2, tensor parallelism, pipelines and Megatron's conventions. For two ranks, or four."""

from collections import OrderedDict

import megatron_model as megatron
import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from training import CLIP, STEPS, Model, adam, batch, loss_of, own_batch, run

distributed.init_process_group("gloo")
rank = distributed.get_rank()


def sharded(data, tensor, backend=None, keep_spread=False):
    mesh = init_device_mesh("cpu", (data, tensor), mesh_dim_names=("data", "tensor"))
    model = Model(8)
    plan = {
        "up": parallel.ColwiseParallel(use_local_output=not keep_spread),
        "down": parallel.RowwiseParallel(),
    }
    parallel.parallelize_module(model, mesh["tensor"], plan)
    if backend:
        torch.compiler.reset()
        model.compile(backend=backend)
    fully_shard(model, mesh=mesh["data"])
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model(batch(step).chunk(data)[mesh["data"].get_local_rank()])).backward()
        optimizer.step()


class Layers(nn.Module):
    """As large models are written for pipelines: a stage deletes the layers of the others."""

    def __init__(self, keep=range(4)):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)]
        self.layers = nn.ModuleDict({str(n): layers[n] for n in keep})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def pipeline(kind, spoil=None):
    cpu = torch.device("cpu")
    if kind == "interleaved":
        stages = [pipelining.PipelineStage(Layers([n]), n, 4, cpu) for n in (rank, rank + 2)]
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_of)
    else:
        if kind == "traced":
            cut = {"layers.2": pipelining.SplitPoint.BEGINNING}
            pipe = pipelining.pipeline(Layers(), (own_batch(0),), split_spec=cut)
            stages = [pipe.build_stage(rank, cpu)]
        else:
            stages = [pipelining.PipelineStage(Layers([2 * rank, 2 * rank + 1]), rank, 2, cpu)]
        schedule = pipelining.Schedule1F1B(stages[0], 2, loss_of)
    optimizer = adam(nn.ModuleList(stage.submod for stage in stages))
    for step in range(STEPS):
        if step == 5 and spoil in stages[0].submod.get_submodule("layers")._modules:
            stages[0].submod.layers[spoil][1].forward = lambda x: (x - 100).sqrt()
        optimizer.zero_grad()
        schedule.step(target=batch(step)) if rank else schedule.step(batch(step))
        optimizer.step()


def replicated_stages():
    """Two stages with two replicas each. One replica of the second stage goes its own way."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    index = mesh["stage"].get_local_rank()
    model = Layers([2 * index, 2 * index + 1])
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=mesh["data"].get_group())
    ends = torch.zeros(4, 5, requires_grad=index > 0), torch.zeros(4, 5, requires_grad=True)
    group = mesh["stage"].get_group()
    stage = pipelining.PipelineStage(wrapped, index, 2, torch.device("cpu"), *ends, group=group)
    schedule, optimizer = pipelining.Schedule1F1B(stage, 2, loss_of), adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        x = batch(2 * step + rank % 2)
        schedule.step(target=x) if index else schedule.step(x)
        optimizer.step()
        if (rank, step) == (3, 5):
            model.layers["3"][0].bias.data += 1


def clipping(wrap, by_hand):
    model = wrap(Model())
    optimizer = adam(model)
    for x in own_batch(0).chunk(2):
        (loss_of(model(x)) / 2).backward()
    for weight in model.parameters():
        if isinstance(model, nn.Sequential):  # nothing has averaged the gradients yet
            distributed.all_reduce(weight.grad.div_(2))
        if by_hand:
            weight.grad.mul_(CLIP / 10)
    if not by_hand:
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()


def unwrapped(model):
    return nn.Sequential(OrderedDict(model.named_children()))


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


if distributed.get_world_size() == 4:
    for backend in (None, "aot_eager"):
        with run(f"both-{backend}", Model(8)):
            sharded(2, 2, backend, keep_spread=True)
    with run("replicated-stages", Layers()):
        replicated_stages()
    raise SystemExit

for name, arguments in {
    "fsdp2": (2, 1),
    "tensor": (1, 2),
    "tensor-spread": (1, 2, None, True),
    "fsdp2-compiled": (2, 1, "aot_eager"),
    "tensor-compiled": (1, 2, "aot_eager", True),
    "tensor-dynamo": (1, 2, "eager", True),
}.items():
    with run(name, Model(8)):
        sharded(*arguments)
for name, arguments in {
    "fsdp2": (fully_shard, False),
    "fsdp2-by-hand": (fully_shard, True),
    "ddp-by-hand": (nn.parallel.DistributedDataParallel, True),
    "averaged-by-hand": (unwrapped, False),
}.items():
    with run(f"clipping-{name}", Model()):
        clipping(*arguments)
with run("heads", Model()):
    Attention()(batch(0).view(1, 2, 4, 5).chunk(2, 1)[rank])  # as after ColwiseParallel
for kind in ("manual", "traced", "interleaved"):
    with run(f"pipeline-{kind}", Layers()):
        pipeline(kind)
for outer in (megatron.Float16OptimizerWithFloat16Params, megatron.DistributedOptimizer):
    with run(outer.__name__, Model()):
        model = megatron.DistributedDataParallel(megatron.Float16Module(Model()))
        optimizer = outer(adam(model))
        for step in range(STEPS):
            loss_of(model(own_batch(step))).backward()
            optimizer.step()
for layer in "12":
    with run(f"pipeline-nan{layer}", Layers()):
        pipeline("manual", layer)
