"""msprobe's "statistics" task at level L0 (modules), with its call stacks turned off.

How its work differs from ours:
- Four figures (max, min, mean, norm): no standard deviation, and no count of NaN, inf or zeros.
- It leaves out the root module.
- The "output" of a backward pass is, to msprobe, the gradient of a module's inputs. Along a chain
  those are the same tensors as ours, one module earlier. Asking for its "input" as well would
  double its work.
- It would measure every parameter and its gradient too. No setting turns that off, so a private
  method is replaced here; as shipped, it costs more.
- It writes a JSON file at the end of each step, on the training thread.
"""

import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from msprobe.pytorch import PrecisionDebugger

from benchmarks.workloads import Workload

SETTINGS = {
    "task": "statistics",
    "level": "L0",
    "extra_info": False,
    "statistics": {"data_mode": ["output"], "summary_mode": "statistics"},
}


class Msprobe:
    """One for a process. Its hooks never come off, so give it a model of its own."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory()
        self._output = Path(self._directory.name, "output")
        config = Path(self._directory.name, "config.json")
        config.write_text(json.dumps(SETTINGS | {"dump_path": str(self._output)}))
        config.chmod(0o600)
        with redirect_stdout(io.StringIO()):
            self._debugger = PrecisionDebugger(config_path=str(config))
        self._debugger.service.hook_manager._get_params_dict = lambda _module: {}

    @contextmanager
    def watching(self, work: Workload, tensors: list[int]) -> Iterator[Callable[[], None]]:
        """Adds to `tensors` how many it has recorded figures for, in each step."""

        def step() -> None:
            self._debugger.start(work.model)
            work.step()
            self._debugger.stop()
            self._debugger.step()

        with redirect_stdout(io.StringIO()):
            yield step
        for path in self._output.glob("step*/*/dump.json"):
            tensors.append(_count(json.loads(path.read_text())["data"]))
        shutil.rmtree(self._output)


def _count(entry: object) -> int:
    if isinstance(entry, dict):
        if entry.get("type") == "torch.Tensor":
            return entry.get("Max") is not None
        return sum(map(_count, entry.values()))
    return sum(map(_count, entry)) if isinstance(entry, list) else 0
