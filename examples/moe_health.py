"""Trains a small Mixtral whose router collapses and whose attention logits grow, long before its
loss shows any harm.

    debug-agent init health
    debug-agent run -- python examples/moe_health.py
    debug-agent health --steps 0-180

Penalties keep the experts' load even, and the weights small. The bug is in the schedule that fades
them out: it has no floor, so from step 100 on they are rewards. `--healthy` adds one.
"""

import argparse
from collections.abc import Sequence

import torch
from torch.nn.functional import cross_entropy
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from debug_agent import adapters

WORDS, BATCH, LENGTH = 16, 16, 16
EXPERTS, CHOSEN = 8, 2
FADE_STEPS = 100


def build() -> MixtralForCausalLM:
    config = MixtralConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        initializer_range=0.1,
        use_cache=False,
    )
    return MixtralForCausalLM(config)


def batch() -> torch.Tensor:
    """Each word is the one two places before it, plus 1 or 2: the model needs its attention."""
    rises = torch.randint(1, 3, [BATCH, LENGTH // 2, 2])
    rises[:, 0] = torch.randint(WORDS, [BATCH, 2])
    return rises.cumsum(1).flatten(1) % WORDS


def penalty(model: MixtralForCausalLM, router_logits: Sequence[torch.Tensor]) -> torch.Tensor:
    terms = [0.05 * load_balancing_loss_func((r,), EXPERTS, CHOSEN) for r in router_logits]
    for name, weight in model.named_parameters():
        makes_logits = "q_proj" in name or "k_proj" in name
        terms.append((3e-3 if makes_logits else 3e-4) * weight.square().sum())
    return torch.stack(terms).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=321)
    parser.add_argument("--healthy", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(options.steps):
        words = batch()
        output = model(words, output_router_logits=True)
        loss = cross_entropy(output.logits[:, :-1].flatten(0, 1), words[:, 1:].flatten())
        adapters.note(loss=loss)  # without the penalties
        strength = 1 - (step / FADE_STEPS) ** 6
        if options.healthy:
            strength = max(strength, 0.5)
        (loss + strength * penalty(model, output.router_logits)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
