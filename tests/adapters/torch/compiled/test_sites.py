"""A compiled model gives the records that the same model gives eagerly."""

import dataclasses
import gc
import weakref
from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from debug_agent import adapters
from tests.adapters.torch.compiled.cases import (
    Block,
    Compiles,
    Net,
    assert_as_eager,
    batch,
    callee,
    probe,
    train,
)

whole = partial(torch.compile, backend="aot_eager", fullgraph=True)


def in_place(model):
    model.compile(backend="aot_eager", fullgraph=True)


def by_function(model):
    return whole(lambda x: model(x))


def by_block(model):
    for block in model.blocks:
        in_place(block)


def wrapped_blocks(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = whole(block)


@pytest.mark.parametrize("given", [True, False], ids=["given", "found"])
@pytest.mark.parametrize("prepare", [whole, in_place, by_function, by_block, wrapped_blocks])
def test_each_way_to_compile(watch, prepare, given):
    compiles = assert_as_eager(watch, Net, prepare, given=given)
    # The first block's input needs no gradient, so compiled blocks have two graphs in any case.
    assert (compiles.graphs, compiles.breaks) == (1 + (prepare in (by_block, wrapped_blocks)), 0)


def test_blocks_share_one_graph_and_keep_their_names(watch):
    assert assert_as_eager(watch, partial(Net, depth=10), by_block).graphs == 2


def test_b10_gradients_fire_in_inductors_backward(watch):
    compiles = assert_as_eager(watch, Net, partial(torch.compile, fullgraph=True))
    assert (compiles.graphs, compiles.breaks) == (1, 0)
    sites = watch.values("SELECT site FROM stats WHERE step = 0 AND tensor = 'grad' ORDER BY seq")
    assert sites.index("blocks.1.up") < sites.index("blocks.0.act") < sites.index("blocks.0.up")


def test_a_backend_without_aot_autograd(watch):
    assert_as_eager(watch, Net, partial(torch.compile, backend="eager", fullgraph=True))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_in_place_op_on_a_view_after_a_probed_layer(watch, backend):
    def make():
        torch.manual_seed(0)
        layers = nn.Unflatten(0, (1, 3)), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)
        return nn.Sequential(*layers)

    assert_as_eager(watch, make, partial(torch.compile, backend=backend, fullgraph=True))


def test_each_gradient_is_paired_with_its_call(watch):
    def run(model, call=None):
        call = callee(model, call)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = [call(batch(i)).square().mean() for i in range(3)]
        for i in (1, 0, 2):
            losses[i].backward()
        optimizer.step()
        return [loss.item() for loss in losses]

    def make():
        model = Net()
        model.blocks[1] = model.blocks[0]
        return model

    assert_as_eager(watch, make, whole, run=run)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    logits: torch.Tensor
    absent: None = None


class Ordered(OrderedDict):
    pass


class Nested(nn.Module):
    def forward(self, x, *, more):
        y = x * more["scale"][0]
        return {"a": [y + 1, None], "b": Pair(y + 2, 3), "c": Fields(y + 3), "d": Ordered(e=y + 4)}


class UsesNested(Net):
    def __init__(self):
        super().__init__(1)
        self.nested = Nested()

    def forward(self, x):
        out = self.nested(self.blocks[0](x), more={"scale": (x,), "text": "t"})
        return out["a"][0] * out["b"].first + out["c"].logits * out["d"]["e"]


def test_nested_values(watch):
    assert_as_eager(watch, UsesNested, whole, run=partial(train, steps=1))


def test_a_hugging_face_model(watch):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        torch.manual_seed(0)
        config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, use_cache=False)
        return GPT2LMHeadModel(config).eval()

    def run(model, call=None):
        loss = callee(model, call)(torch.arange(6)[None]).logits.square().mean()
        loss.backward()
        return loss.item()

    assert assert_as_eager(watch, make, whole, probe(tensors=["output", "grad"]), run).graphs == 1


class Breaking(Block):
    def forward(self, x):
        y = self.up(x)
        torch._dynamo.graph_break()
        return self.act(adapters.inspect(y, "after")) + x


def test_the_users_own_graph_breaks(watch):
    def make():
        model = Net()
        model.blocks[1] = Breaking()
        return model

    assert_as_eager(watch, make, partial(torch.compile, backend="aot_eager"))


class Checkpointed(Net):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_checkpoint_inside_the_graph_is_recorded_once(watch, backend):
    models = iter([Net(), Checkpointed()])
    prepare = partial(torch.compile, backend=backend, fullgraph=True)
    assert_as_eager(watch, lambda: next(models), prepare)


def test_a_checkpoint_around_a_compiled_block_gives_recompute(watch):
    watch(probe("blocks.1.up", ["output", "grad"]), model := Checkpointed())
    by_block(model)
    train(model, 1)
    phases = watch.values("SELECT phase, call FROM stats ORDER BY seq")
    assert phases == [("forward", 0), ("recompute", 0), ("backward", 0)]


def test_changing_shapes(watch):
    def run(model, call=None):
        losses = [callee(model, call)(torch.ones(rows, 4)).sum() for rows in (2, 3, 4)]
        losses[-1].backward()
        return [loss.item() for loss in losses]

    assert assert_as_eager(watch, Net, whole, run=run).graphs == 2


def test_inference(watch):
    @torch.inference_mode()
    def run(model, call=None):
        return [callee(model, call)(batch(step)).sum().item() for step in range(3)]

    assert assert_as_eager(watch, Net, by_function, run=run).graphs == 1


def test_the_gradient_of_an_input_includes_its_uses_outside_the_graph(watch):
    watch(probe("x", ["grad"]))
    x = torch.ones(3, requires_grad=True) * 1
    (whole(lambda x: adapters.inspect(x, "x") * 2)(x) + x * 5).sum().backward()
    np.testing.assert_array_equal([row["value"] for row in watch.dumps()], [[7, 7, 7]])


def test_sites_have_their_calling_line(watch):
    watch("", model := Net())
    train(model, 1, whole(model))
    sources = dict(watch.values("SELECT site, source FROM sites"))
    code = Block.forward.__code__
    line = f"{code.co_filename}:{code.co_firstlineno + 1}"
    assert sources["blocks.1.up"] == sources["gate"] == line


def test_spans_nest(watch):
    watch(probe("blocks.0.**", actions=["trace"]), model := Net())
    train(model, 1, whole(model))
    spans = watch.values("SELECT site, start_ns, start_ns + duration_ns FROM spans ORDER BY seq")
    assert [site for site, *_ in spans] == ["blocks.0", "blocks.0.up", "blocks.0.act"]
    assert spans[0][1] <= spans[1][1] <= spans[2][1] <= spans[0][2]


def test_weights_and_their_gradients(watch):
    assert_as_eager(watch, Net, by_function, probe(tensors=["weight", "weight_grad"]))


def test_the_users_own_hooks_still_run(watch):
    def make():
        model = Net()
        model.blocks[0].up.register_forward_hook(lambda _module, _args, output: output * 3)
        return model

    assert assert_as_eager(watch, make, whole).graphs == 1


def test_a_global_hook_that_the_user_adds_later_is_noticed(watch):
    watch("", model := Net())
    compiled = by_function(model)
    compiled(batch())

    def silence(module, args):
        return args[0] * 0 if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_pre_hook(silence):
        torch.testing.assert_close(compiled(batch()), model(batch()))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_whole_training_step_in_one_compiled_function(watch, backend):
    def run(model, call=lambda function: function):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step = call(step)
        return [step(batch(i)).item() for i in range(3)]

    config = probe(tensors=["output", "grad", "weight_grad"])
    assert_as_eager(watch, Net, lambda _: partial(torch.compile, backend=backend), config, run)


def test_ddp_with_a_graph_that_dynamo_splits_into_buckets(watch):
    def make():
        model = Net(0)
        model.blocks.extend(nn.Linear(width, 512, bias=False) for width in (4, 512, 512))
        return model

    def parallel(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_as_eager(watch, make, parallel, run=partial(train, steps=1))
    finally:
        torch.distributed.destroy_process_group()


def test_the_model_is_not_kept_alive(watch):
    watch(probe(), model := Net())
    compiles = Compiles()
    train(model, 1, whole(model))
    reference = weakref.ref(model.blocks[0].up.weight)
    del model
    gc.collect()
    assert compiles.graphs == 1
    assert reference() is None
