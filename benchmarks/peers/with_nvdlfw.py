"""nvdlfw-inspect's LogTensorStats, with its default logger and no reduction across ranks.

How its work differs from ours:
- It has no hooks of its own: a framework calls it. The hooks here hand it the tensors that we see.
- Five figures (min, max, mean, std, l2): no count of NaN, inf or zeros.
- It writes a line of text for each figure, on the training thread.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import nvdlfw_inspect.api as inspect
import torch

from benchmarks.workloads import Workload
from debug_agent.adapters.core.base.trees import leaves

FIGURES = ["min", "max", "mean", "std", "l2_norm"]
FEATURE = {"enabled": True, "tensors": ["output", "grad"], "stats": FIGURES, "freq": 1}
SECTION = {
    "enabled": True,
    "layers": {"layer_name_regex_pattern": ".*"},
    "LogTensorStats": FEATURE,
}


class Nvdlfw:
    """One for a process."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory()
        inspect.initialize({"all": SECTION}, log_dir=self._directory.name)
        (self._log,) = Path(self._directory.name).glob("*statistics_logs/*.log")

    @contextmanager
    def watching(
        self, work: Workload, tensors: list[int], only: Collection[torch.nn.Module] = ()
    ) -> Iterator[Callable[[], None]]:
        """Adds to `tensors` how many it has recorded figures for, in each step."""

        def step() -> None:
            work.step()
            inspect.step()

        with ExitStack() as stack:
            for name, module in work.model.named_modules(prefix="model"):
                if not only or module in only:
                    stack.enter_context(module.register_forward_hook(partial(_hook, name)))
            yield step
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        tensors += Counter(line.split()[-2] for line in lines if "_l2_norm " in line).values()


def _hook(name: str, _module: object, _inputs: object, output: object) -> None:
    for _, tensor in leaves(output, torch.Tensor):
        _log(name, "output", tensor.detach())
        if tensor.requires_grad:
            tensor.register_hook(partial(_log, name, "grad"))


def _log(name: str, kind: str, tensor: torch.Tensor) -> None:
    inspect.base.log_tensor_stats(name, tensor=tensor, tensor_name=kind, skip_reduction=True)
