"""What taps cost in a graph that Inductor compiled, with their gates shut and open."""

from collections.abc import Callable
from functools import partial

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.measure import QUICK, compare, ready, watching
from debug_agent import adapters

TAPPED = "a tap on every output and gradient"
STATISTICS = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'


def make_model() -> GPT2LMHeadModel:
    """A third of distilgpt2, in its layers and its vocabulary, so that it compiles in time."""
    torch.manual_seed(0)
    size = {"n_layer": 1, "n_embd": 24} if QUICK else {"n_layer": 2}
    config = GPT2Config(vocab_size=16752, bos_token_id=0, eos_token_id=0, use_cache=False, **size)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return model


def main() -> None:
    plain, tapped, tokens = make_model(), make_model(), torch.randint(16752, (2, 128))
    # Two functions, since Dynamo keeps its graphs with the function.
    plain_loss = torch.compile(lambda: plain(tokens, labels=tokens).loss, fullgraph=True)
    tapped_loss = torch.compile(lambda: tapped(tokens, labels=tokens).loss, fullgraph=True)

    def step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> None:
        loss().backward()
        model.zero_grad()
        adapters.step()

    with watching() as watch:
        # A model that was not given to `attach` gets no taps. Had it been compiled before
        # `attach`, the first probe would have it compiled again.
        watch(STATISTICS, tapped)
        step(plain, plain_loss)
        step(tapped, tapped_loss)
        rows = len(watch.stats())

        steps = {
            "no taps": partial(step, plain, plain_loss),
            TAPPED: partial(step, tapped, tapped_loss),
        }
        title = f"GPT-2 under Inductor, 2x128 tokens, forward and backward, {rows} tensors"
        for state, config, target in ("off", "", 1.03), ("statistics", STATISTICS, 1.10):
            watch.edit(config)
            with torch.compiler.set_stance("fail_on_recompile"):
                step(tapped, tapped_loss)
                compare(
                    f"{title}: {state}",
                    ready(steps),
                    rounds=50,
                    calls=1,
                    warm_up=None,
                    targets={TAPPED: target},
                )
        assert len(watch.stats()) > 2 * rows > 0


if __name__ == "__main__":
    main()
