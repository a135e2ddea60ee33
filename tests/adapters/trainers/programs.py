"""Training scripts that know nothing of debug-agent.

Each prints, for every call of its layer `head`, the library's own step and the output's maximum.
"""

import json
import sys

HUGGING_FACE = """
import json, sys
from transformers.trainer import Trainer, TrainingArguments
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())
        self.head = torch.nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": (self.head(self.body(x)) - labels).square().mean()}

def make(callbacks=None, model=None, **changes):
    torch.manual_seed(0)
    data = [{"x": x, "labels": x[:1]} for x in torch.randn(14, 4)]
    arguments = dict(
        output_dir="out", max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=3,
        eval_strategy="steps", eval_steps=2, eval_on_start=True, save_steps=4, logging_steps=1,
        report_to=[], use_cpu=True, disable_tqdm=True,
    )
    model = model or Model()
    trainer = Trainer(
        model, TrainingArguments(**arguments | changes), train_dataset=data, eval_dataset=data[:4],
        callbacks=callbacks,
    )
    calls = []
    model.head.register_forward_hook(
        lambda head, _, y: calls.append((trainer.state.global_step, head.training, y.max().item()))
    )
    return trainer, calls

if __name__ == "__main__":
    trainer, calls = make()
    trainer.train(resume_from_checkpoint=(sys.argv[1:] or [None])[0])
    print("\\n" + json.dumps(calls))
"""

LIGHTNING = """
import json, sys
import PACKAGE as L
import torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())
        self.head = torch.nn.Linear(8, 1)
        self.calls = []

    def training_step(self, x, index):
        y = self.head(self.body(x))
        self.calls.append((self.global_step, self.training, y.max().item()))
        self.log("max", y.max(), batch_size=2)
        return y.square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def make(**changes):
    torch.manual_seed(0)
    data = torch.randn(14, 4)
    arguments = dict(
        max_steps=6, accumulate_grad_batches=3, logger=False, accelerator="cpu",
        enable_progress_bar=False, enable_model_summary=False,
        callbacks=[L.callbacks.ModelCheckpoint("out", "{step}", save_top_k=-1)],
    )
    loaders = [torch.utils.data.DataLoader(part, batch_size=2) for part in (data, data[:4])]
    return L.Trainer(**arguments | changes), Model(), loaders

if __name__ == "__main__":
    trainer, model, loaders = make()
    trainer.fit(model, *loaders, ckpt_path=(sys.argv[1:] or [None])[0])
    print("\\n" + json.dumps(model.calls))
"""

HEAD = '[probe.head]\nmatch = "head"'
ROWS = "SELECT step, max FROM stats WHERE site = 'head' ORDER BY seq"


def load(source):
    """The script's functions, in this process."""
    names = {"__name__": "script"}
    exec(source, names)
    return names


def run(agent, source, name, *arguments):
    """Under `debug-agent run`. Returns the calls that the script has seen."""
    command = (sys.executable, agent.script(source), *arguments)
    result = agent.run(*command, env={"DEBUG_AGENT_RUN": name})
    return [tuple(call) for call in json.loads(result.stdout.splitlines()[-1])]


def expected(calls):
    """An evaluation stays with the training step before it, or with the first."""
    step, rows = calls[0][0], []
    for theirs, training, value in calls:
        step = theirs if training else step
        rows.append((step, value))
    return rows


def mentions_us(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    return [p for p in files if b"debug_agent" in p.read_bytes() or b"DebugAgent" in p.read_bytes()]
