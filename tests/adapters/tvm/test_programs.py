"""Whole programs under `debug-agent run`."""

import sys

import torch
from transformers import BertConfig, BertModel, BertTokenizer

from tests.adapters.tvm.building import HIDDEN, assert_close
from tests.harness import ROOT


def test_the_example_builds_once_and_records_what_each_config_asks(agent, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "model", "is"]
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
    BertModel(config).save_pretrained(tmp_path / "bert")

    options = ["--model", tmp_path / "bert", "--directory", tmp_path]
    out = agent.execute([sys.executable, ROOT / "examples/tvm_probe.py", *options]).stdout

    assert float(out.partition("difference from PyTorch: ")[2].split()[0]) < 1e-4
    sites = "SELECT list(site ORDER BY seq) FROM stats GROUP BY config ORDER BY min(seq)"
    assert agent.values(sites) == [
        ["encoder.layer.0", "encoder.layer.1"],
        [
            *(f"encoder.layer.1.attention.self.{name}" for name in ("query", "key", "value")),
            "encoder.layer.1.intermediate.intermediate_act_fn:aten.gelu#0",
        ],
    ]


def test_a_vm_is_found_even_if_our_import_is_what_imports_tvm(agent):
    agent.write('[probe.relu]\ntype = "relu"\nactions = ["dump"]')
    script = agent.script(
        """
        import debug_agent.adapters.tvm
        from tests.adapters.tvm.building import Mlp, export, forward, machine

        forward(machine(export(Mlp())))
        """
    )
    agent.run(sys.executable, script, env={"PYTHONPATH": ROOT})
    (dump,) = agent.rows("SELECT * FROM dumps")
    assert_close(agent.store().load(dump), HIDDEN)
