"""Compiles a pretrained sentence encoder with TVM, and changes what is recorded while it runs.

    python examples/tvm_probe.py [--model NAME_OR_PATH] [--directory DIR]

The script starts itself under `debug-agent run`. It builds the model once, and then does what you
would do in an editor: it saves a new config while the model is answering requests.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("debug-agent"))
SENTENCE = "The compiled model is built once and probed while it runs."

FIRST_CONFIG = """\
[store]
url = "runs"

[probe.layers]
match = "encoder.layer.*"
limit = 1
"""

SECOND_CONFIG = """\
[store]
url = "runs"

[probe.attention]
match = "encoder.layer.1.attention.self.{query,key,value}"
limit = 1

[probe.activation]
match = "encoder.layer.1.**"
op = "aten.gelu"
actions = ["stats", "call"]
callback = "report"
limit = 1
"""


def serve(name: str, config: Path) -> None:
    import torch
    import tvm
    from transformers import AutoModel, AutoTokenizer
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    from debug_agent import adapters
    from debug_agent.adapters.sdk import Record
    from debug_agent.adapters.tvm import instrument_module

    adapters.detach()  # `run` has attached us, and PyTorch's own pass is not to be recorded
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")["input_ids"]
    model = AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    with torch.no_grad():
        expected = model(tokens).last_hidden_state.numpy()
        program = torch.export.export(model, (tokens,))

    print(f"Building {name} ...", flush=True)
    mod = instrument_module(from_exported_program(program))
    executable = tvm.compile(relax.get_pipeline("zero")(mod), target="llvm")
    encode = relax.VirtualMachine(executable, tvm.cpu())["main"]
    request = tvm.runtime.tensor(tokens.numpy())

    reported = threading.Event()

    def report(record: Record) -> None:
        print(f"Step {record.step}: {record.site} gave {record.value.shape} at {record.source}")
        reported.set()

    adapters.register_callback("report", report)
    adapters.attach(required=True)
    error = abs(encode(request)[0].numpy() - expected).max()
    print(f"Largest difference from PyTorch: {error:.1e}")

    print(f"Editing {config} ...", flush=True)
    config.write_text(SECOND_CONFIG)
    deadline = time.monotonic() + 120
    while not reported.wait(0.1):
        if time.monotonic() > deadline:
            sys.exit("The edit did not take effect; see `debug-agent status`.")
        encode(request)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--directory", type=Path, help="for the config and the store")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.model, options.serve)
        return
    directory = options.directory or Path(tempfile.mkdtemp(prefix="tvm-probe-"))
    directory.mkdir(parents=True, exist_ok=True)
    config = directory / "probes.toml"
    config.write_text(FIRST_CONFIG)
    script = [sys.executable, __file__, "--model", options.model, "--serve", str(config)]
    run = ["run", "--config", str(config), "--", *script]
    for command in (run, ["show", "--store", str(directory / "runs")]):
        if code := subprocess.call([COMMAND, *command]):
            sys.exit(code)


if __name__ == "__main__":
    main()
