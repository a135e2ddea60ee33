"""`diff` on generated text: padding, the first token that differs, and what explains it."""

import json

import pytest
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

from debug_agent import adapters
from debug_agent.agent.analysis.diff import Side, diff

PROMPT = 7
DUMP_ALL = '[probe.all]\nmatch = "**"\nactions = ["dump"]\ntensors = ["input", "output"]\n'
DUMP_OUTPUTS = '[probe.all]\nmatch = "**"\nactions = ["dump"]\n'
MEASURE_ALL = '[probe.all]\nmatch = "**"\ntensors = ["input", "output"]\n'
DUMP_ROOT = '[probe.root]\nmatch = "<root>"\nactions = ["dump"]\ntensors = ["input", "output"]\n'
ATTENTION = "model.layers.0.self_attn.o_proj"


class Generated:
    """A run of a tiny model on two prompts, of which the first is padded on the left."""

    def __init__(self, watch, config, attention, dtype="float32", change=None, seed=0, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 64}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
        model = LlamaForCausalLM(LlamaConfig(**sizes, attn_implementation=attention))
        model = model.to(getattr(torch, dtype)).eval()
        ids = torch.randint(3, 500, (2, PROMPT))
        ids[0, :3] = 0
        if change:
            model.get_parameter(change).data.mul_(-1)
        options = {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": 0} | options
        options |= {"output_logits": True, "return_dict_in_generate": True}
        watch(config, model)
        torch.manual_seed(seed)
        result = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **options)
        adapters.detach()
        self.run, self.tokens, self.logits = watch.run, result.sequences[:, PROMPT:], result.logits

    def parts_from(self, other):
        """The first step, and there the first sequence, with another token."""
        return tuple((self.tokens != other.tokens).T.nonzero()[0].tolist())


def compare(watch, a, b, **options):
    store = watch.agent.store()
    return diff(Side(store, a.run), Side(store, b.run), **options)


def said(result, text):
    return any(text in note for note in result.notes)


@pytest.mark.parametrize("config", [DUMP_ALL, DUMP_OUTPUTS], ids=["mask", "attention weights"])
def test_padding_is_left_out_and_said_to_be(watch, config):
    fused, eager = (Generated(watch, config, attention) for attention in ("sdpa", "eager"))
    assert torch.equal(fused.tokens, eager.tokens)
    result = compare(watch, fused, eager)
    assert (result.first, result.token) == (None, None)
    assert result.padding.first_differs.startswith(ATTENTION)
    assert said(result, "padding positions were left out")

    first = compare(watch, fused, eager, with_padding=True).first
    assert first.a.site == ATTENTION
    assert any(f"at [0, {position}," in first.verdict.detail for position in range(3))


def test_a_close_choice_that_rounding_changes_is_named_with_its_margin(watch):
    fused, eager = (
        Generated(watch, DUMP_OUTPUTS, attention, "bfloat16", max_new_tokens=16)
        for attention in ("sdpa", "eager")
    )
    step, sequence = fused.parts_from(eager)
    printed = watch.agent.json("diff", fused.run, eager.run, code=1)
    token = printed["token"]
    assert (token["step"], token["sequence"]) == (step, sequence)
    for side, run in (("a", fused), ("b", eager)):
        best, second = run.logits[step][sequence].topk(2).values.tolist()
        assert token[side]["token"] == run.tokens[sequence, step]
        assert token[side]["margin"] == best - second
    assert token["logit_gap"] == (fused.logits[step] - eager.logits[step])[sequence].abs().max()
    first = printed["first"]
    assert (first["site"], first["step"], first["rtol"]) == (ATTENTION, 0, 0)

    text = watch.agent.cli("diff", fused.run, eager.run, code=1).stdout
    assert text.startswith(f"first token that differs: step {step}, rank 0, sequence {sequence}\n")
    assert f"a margin of {token['a']['margin']:.3g}" in text
    assert "where rounding first differs" in text


@pytest.mark.parametrize(
    ("config", "options"),
    [(DUMP_ALL, {}), (DUMP_ALL, {"use_cache": False}), (DUMP_ALL + '[step]\nsource = "user"', {})],
    ids=["cached", "uncached", "in one step"],
)
def test_a_wrong_weight_explains_the_token_past_the_padding(watch, config, options):
    wrong = "model.layers.1.mlp.down_proj"
    good = Generated(watch, config, "sdpa", **options)
    bad = Generated(watch, config, "eager", change=f"{wrong}.weight", **options)
    result = compare(watch, good, bad)
    token = result.token
    assert (token.step + token.call, token.sequence) == good.parts_from(bad)
    assert (token.basis, result.first.a.site) == ("input_ids", wrong)
    assert said(result, "beyond tolerance")


def test_a_sampled_token_is_the_one_that_was_fed_back(watch):
    a, b = (Generated(watch, DUMP_ROOT, "sdpa", seed=seed, do_sample=True) for seed in (1, 2))
    step, sequence = a.parts_from(b)
    result = compare(watch, a, b)
    token = result.token
    assert (token.step, token.sequence, token.logit_gap) == (step, sequence, 0)
    assert [token.a.token, token.b.token] == [run.tokens[sequence, step] for run in (a, b)]
    assert said(result, "the sampler's seed")


def test_the_version_of_transformers_is_there_to_compare(watch):
    run = Generated(watch, DUMP_ROOT, "sdpa").run
    (versions,) = watch.agent.values(
        "SELECT versions FROM processes WHERE event = 'began'", run=run
    )
    assert json.loads(versions)["transformers"] == transformers.__version__


def test_with_statistics_alone_the_missing_probes_are_named(watch):
    fused, eager = (Generated(watch, MEASURE_ALL, attention) for attention in ("sdpa", "eager"))
    result = compare(watch, fused, eager)
    assert (result.first.a.site, result.token, result.padding) == (ATTENTION, None, None)
    assert said(result, 'its margin, add a probe with match = "<root>"')
    assert said(result, "no attention_mask was dumped")

    fused, eager = (Generated(watch, MEASURE_ALL + DUMP_ROOT, each) for each in ("sdpa", "eager"))
    result = compare(watch, fused, eager)
    assert said(result, "include padding positions")
    assert not said(result, "add a probe")
