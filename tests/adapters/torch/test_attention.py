"""The tensor `attention_logits`, against the whole matrix in float64."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from debug_agent import adapters
from debug_agent.adapters.torch.derived.attention import extremes
from tests.reference import assert_attention

PROBE = '[probe.p]\nmatch = "**"\ntensors = ["attention_logits"]\nactions = ["stats", "dump"]\n'
LENGTH, WIDTH = 40, 8  # more queries than one block holds
RANDOM = torch.Generator().manual_seed(0)
Q, K = 3 * torch.randn(2, 2, 4, LENGTH, WIDTH, generator=RANDOM)
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
SEEN = torch.rand(2, 1, LENGTH, LENGTH, generator=RANDOM) > 0.5
SEEN[1, :, 3] = False  # a query that sees nothing
BIAS = torch.randn(4, LENGTH, LENGTH, generator=RANDOM).where(SEEN, -1e4)
SCALE = WIDTH**-0.5


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    if "memory" not in request.node.name:
        monkeypatch.setattr(extremes, "BLOCK_VALUES", 1)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, q, k):
        return self.function(q * self.gain, k)


def product(q, k, scale=None):
    return (q.double() @ k.double().mT * (scale or q.shape[-1] ** -0.5)).detach().numpy()


def without_fusion(q, k):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, k, BIAS)


def in_place(q, k):
    logits = torch.einsum("bhqd,bhkd->bhqk", q, k).add_(BIAS / SCALE).mul_(SCALE)
    logits.masked_fill_(~CAUSAL, -math.inf)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1) @ k


FORMS = {
    "plain": (lambda q, k: attend(q, k, k, scale=0.1), product(Q, K, 0.1), True),
    "causal": (lambda q, k: attend(q, k, k, is_causal=True), product(Q, K), CAUSAL),
    "boolean": (lambda q, k: attend(q, k, k, SEEN), product(Q, K), SEEN),
    "additive": (lambda q, k: attend(q, k, k, BIAS), product(Q, K), SEEN),
    "grouped": (
        lambda q, k: attend(q, k[:, :2], k[:, :2], is_causal=True, enable_gqa=True),
        product(Q, K[:, [0, 0, 1, 1]]),
        CAUSAL,
    ),
    "dropout": (lambda q, k: attend(q, k, k, None, 0.5, True), product(Q, K), CAUSAL),
    "math": (without_fusion, product(Q, K), SEEN),
    "huge": (
        lambda q, k: (q @ k.mT * 1e3).where(CAUSAL, -1e9).softmax(-1),
        product(Q, K, 1e3),
        CAUSAL,
    ),
    "in place": (in_place, product(Q, K), SEEN & CAUSAL),
    "checkpoint": (
        lambda q, k: checkpoint(attend, q, k, k, use_reentrant=False),
        product(Q, K),
        True,
    ),
}


def results(model, mode, *inputs, **options):
    """Everything that a probe must not change."""
    torch.manual_seed(0)
    model.zero_grad()
    with mode():
        output = model(*inputs, **options)
    output = output if isinstance(output, torch.Tensor) else output[0]
    if output.requires_grad:
        output.square().sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return [tensor.detach().numpy().tobytes() for tensor in (output, torch.rand(1), *gradients)]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_each_form_gives_each_querys_extremes_and_the_same_bits(watch, mode):
    model = nn.ModuleDict({name: Calling(form[0]) for name, form in FORMS.items()})
    plain = [results(module, mode, Q, K) for module in model.values()]
    watch(PROBE, model)
    assert [results(module, mode, Q, K) for module in model.values()] == plain
    rows, dumps = watch.stats(), watch.dumps()
    assert [row["site"] for row in rows] == list(FORMS)
    for row, dump in zip(rows, dumps, strict=True):
        assert_attention(row, dump["value"], *FORMS[row["site"]][1:])
    assert watch.probe("p")["note"] is None


@pytest.mark.parametrize(("trains", "need_weights"), [(True, True), (True, False), (False, False)])
def test_multihead_attention_keeps_its_kernel(watch, trains, need_weights):
    def run():
        with profile() as profiled:
            found = results(model, nullcontext if trains else torch.no_grad, x, x, x, **options)
        names = {event.name for event in profiled.events()}
        return found, {name for name in names if name.startswith("aten::_") and "attention" in name}

    model, x = nn.MultiheadAttention(WIDTH, 2, batch_first=True).train(trains), Q[:, 0]
    nn.init.normal_(model.in_proj_bias)
    options = {"key_padding_mask": ~SEEN[:, 0, 0], "need_weights": need_weights}
    projected = x.double() @ model.in_proj_weight.double().T + model.in_proj_bias.double()
    q, k, _ = projected.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    plain = run()
    watch(PROBE, model)
    assert run() == plain
    assert_attention(*watch.stats(), watch.dumps()[0]["value"], product(q, k), SEEN[:, :, :1])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_hugging_face_models_from_a_mid_run_edit_on(watch, family, implementation):
    def spy(module, q, k, *rest, **options):
        k_by_head = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        expected.append(product(q, k_by_head))
        return transformers.AttentionInterface()["sdpa"](module, q, k, *rest, **options)

    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 9}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 8, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model, expected = transformers.AutoModel.from_config(config).eval(), []
    tokens, padding = torch.randint(9, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    transformers.AttentionInterface.register("spy", spy)
    transformers.AttentionMaskInterface.register(
        "spy", transformers.AttentionMaskInterface()["sdpa"]
    )
    for name in ("spy", implementation):
        model.set_attn_implementation(name)
        plain = results(model, nullcontext, tokens, attention_mask=padding)
    watch("", model)
    for step in range(2):
        adapters.step(step)
        assert results(model, nullcontext, tokens, attention_mask=padding) == plain
        watch.edit(PROBE)
    site = "h.{}.attn" if family == "gpt2" else "layers.{}.self_attn"
    assert [(r["step"], r["site"]) for r in watch.stats()] == [(1, site.format(n)) for n in (0, 1)]
    seen = CAUSAL[:6, :6] & padding.bool()[:, None, None]
    for row, dump, logits in zip(watch.stats(), watch.dumps(), expected, strict=True):
        assert_attention(row, dump["value"], logits, seen)


def test_each_probe_and_rule_gets_it_at_its_own_innermost_module(watch):
    model = Calling(Calling(FORMS["causal"][0]))
    rule = '[rule.r]\nwhen = "threshold"\ntensors = ["attention_logits"]\nstat = "max"\nabove = 9\n'
    watch(PROBE.replace("**", "<root>") + rule, model)
    model(Q, K)
    adapters.step()
    assert [row["site"] for row in watch.dumps()] == ["<root>"]
    assert watch.values("SELECT site FROM events WHERE kind = 'rule'") == ["function"]


def test_peak_memory_does_not_grow_with_the_square_of_the_sequence(watch):
    def peak(length):
        q = torch.randn(1, 4, length, WIDTH)
        with torch.no_grad(), profile(profile_memory=True) as profiled:
            model(q, q)
        events = (e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]")
        return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()

    watch(PROBE, model := Calling(FORMS["causal"][0]))
    short, long = peak(2048), peak(8192)
    assert [row["shape"] for row in watch.stats()] == [[1, 4, 2048, 2], [1, 4, 8192, 2]]
    assert long < 2 * short < 4 * 8192**2 * 4 / 8


def test_steps_that_do_not_ask_run_under_no_mode(watch):
    model = Calling(lambda q, k: torch._C._len_torch_dispatch_stack())
    watch(PROBE + "every = 2", model)
    assert [model(Q, K) for _ in range(4)] == [1, 0, 1, 0]


@pytest.mark.parametrize("config", [PROBE, '[probe.p]\nop = "mm"'], ids=["logits", "ops"])
def test_an_interrupt_leaves_no_mode_on_after_its_step(watch, config):
    def interrupted(q, k):
        raise KeyboardInterrupt

    watch(config, model := Calling(interrupted))
    with pytest.raises(KeyboardInterrupt):
        model(Q, K)
    adapters.step()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_autocast_does_not_narrow_the_product_and_an_encoder_stays_fused(watch):
    def run():
        with torch.autocast("cpu"):
            mixed = model["mixed"](Q, K)
        with torch.no_grad():
            return mixed, model["encoder"](Q[:, 0], src_key_padding_mask=~CAUSAL[[9, 19]])

    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    model = nn.ModuleDict({"mixed": Calling(FORMS["causal"][0]), "encoder": encoder})
    plain = run()
    watch(PROBE, model)
    assert all(map(torch.equal, run(), plain))
    logits = product(Q.bfloat16(), K.bfloat16())
    assert_attention(*watch.stats(), watch.dumps()[0]["value"], logits, CAUSAL)
    assert "encoder_layer" in watch.probe("p")["note"]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("function", "compiled", "note"),
    [
        (lambda q, k: (q @ k[0, 0].T).softmax(-1), False, "no attention was found"),
        (lambda q, k: flex_attention(q, k, k), False, "cannot see inside flex_attention"),
        (Calling(in_place), True, "inside a compiled graph"),
    ],
)
def test_status_says_what_cannot_be_seen(watch, function, compiled, note):
    model = Calling(function)
    plain = results(model, torch.no_grad, Q, K)
    watch(PROBE, model)
    run = torch.compile(model, backend="eager") if compiled else model
    assert results(run, torch.no_grad, Q, K) == plain
    adapters.step()
    assert note in watch.probe("p")["note"]
    assert watch.stats("site = 'function'" if compiled else "true") == []
