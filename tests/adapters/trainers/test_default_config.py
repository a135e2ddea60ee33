"""Real trainers under the default config: no fault on healthy runs, and the trainer's own loss."""

import lightning
import pytest
import torch
import transformers

from debug_agent import adapters
from debug_agent.agent import presets
from debug_agent.agent.analysis.why import why

SMALL = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


def verdict(watch):
    adapters.detach()
    return why(watch.agent.store(), watch.run)


def noted(watch, key):
    return watch.agent.values(
        "SELECT number FROM notes WHERE key = ? ORDER BY step", key, run=watch.run
    )


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("CausalLM", lambda: transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)),
        ("MaskedLM", lambda: transformers.BertConfig(**SMALL, intermediate_size=16)),
        ("CausalLM", lambda: transformers.LlamaConfig(**SMALL, intermediate_size=16)),
    ],
    ids=["gpt2", "bert", "llama"],
)
def test_hugging_face(watch, tmp_path, kind, config):
    watch(presets.DEFAULT)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config(), attn_implementation="eager"
    )
    padding = torch.arange(8) < torch.randint(4, 9, (64, 1))
    data = [
        {"input_ids": ids, "labels": ids, "attention_mask": mask.long()}
        for ids, mask in zip(torch.randint(32, (64, 8)), padding, strict=True)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        **{"max_steps": 24, "warmup_steps": 10, "gradient_accumulation_steps": 2},
        **{"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 8, "save_strategy": "no"},
        **{"gradient_checkpointing": True, "use_cpu": True, "report_to": [], "disable_tqdm": True},
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
    trainer.train()
    found, logs = verdict(watch), [log for log in trainer.state.log_history if "loss" in log]
    assert (found.fault, found.notices) == (None, [])
    for key in ("loss", "grad_norm"):
        assert noted(watch, key) == pytest.approx([log[key] for log in logs], rel=1e-4)


class Autoencoder(lightning.LightningModule):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon, self.losses = epsilon, []
        self.encode = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Dropout(0.1))
        self.decode = torch.nn.Linear(3, 6)

    def training_step(self, x, number):
        error = (self.decode(self.encode(x)) - x).square() * (number != 21)
        self.losses.append((loss := (error + self.epsilon).sqrt().mean()).item())
        return loss

    def validation_step(self, x):
        self.decode(self.encode(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("epsilon", [0.5, 0.0])
def test_lightning(watch, epsilon):
    watch(presets.DEFAULT)
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randn(24 * 32, 6), 32)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, val_check_interval=8, **quiet)
    trainer.fit(model := Autoencoder(epsilon), loader, loader)
    found = verdict(watch)
    assert noted(watch, "loss") == pytest.approx(model.losses, nan_ok=True)
    if epsilon:
        assert (found.fault, found.notices) == (None, [])
    else:
        assert [found.fault[key] for key in ("step", "op", "phase")] == [
            21,
            "aten.sqrt",
            "backward",
        ]
        assert found.fault["user_source"].startswith(__file__)
