"""Training in eval mode, and on the same batch again and again."""

import weakref
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.loop.check import PATIENCE, Loop, listed, weights_of
from debug_agent.adapters.torch.diagnose.peeks import Peek

MAX_INPUTS = 8


class EvalMode:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._in_eval: sdk.WeakKeys[Optimizer, int] = sdk.WeakKeys()
        """For how many updates in a row each optimizer's model was in eval mode."""
        self._calls: dict[int, weakref.ref[nn.Module]] = {}
        """The outermost modules that were called in eval mode, with gradients on."""
        self._any_in_training = False

    def model_called(self, module: nn.Module) -> None:
        if module.training:
            self._any_in_training = True
        elif len(self._calls) < MAX_INPUTS:
            self._calls[id(module)] = weakref.ref(module)

    def before_update(self, optimizer: Optimizer) -> None:
        """Of several optimizers that step in a row, only the first has calls to go by."""
        calls = [module for called in self._calls.values() if (module := called()) is not None]
        self._calls = {}
        any_in_training, self._any_in_training = self._any_in_training, False
        if not (calls or any_in_training):
            return
        held = set(map(id, weights_of(optimizer))) if calls else set()
        trained = [module for module in calls if not held.isdisjoint(map(id, module.parameters()))]
        # With one part frozen in eval mode, the optimizer also serves another that is not.
        others = held.difference(id(w) for module in trained for w in module.parameters())
        is_whole = bool(trained) and not (any_in_training and others)
        streak = self._in_eval[optimizer] = self._in_eval.get(optimizer, 0) + 1 if is_whole else 0
        if streak == PATIENCE:
            self._report([inner for module in trained for inner in module.modules()])

    def _report(self, modules: list[nn.Module]) -> None:
        affected = [module for module in modules if _depends_on_mode(module)]
        if any(module.training for module in affected):
            return
        kinds = listed(sorted({type(module).__name__ for module in affected}))
        message = f"The model has been trained in eval mode for {PATIENCE} updates"
        effect = f", so its {kinds} layers act as in inference" if affected else ""
        advice = "call model.train() before training, and again after each evaluation"
        self._loop.report("eval_mode", message + effect, advice, is_fault=bool(affected))


class SameBatch:
    """Takes checksums of the first updates' inputs. `why` compares them between ranks."""

    def __init__(self, loop: Loop, store: Callable[[dict[str, object]], None]) -> None:
        self._loop = loop
        self._store = store
        self._batches: dict[int, list[Peek]] = {}
        self._is_data_parallel = False

    def batch_given(self, module: nn.Module, arguments: object) -> None:
        if (update := self._loop.updates) < PATIENCE and update not in self._batches:
            inputs = sdk.leaves(arguments, Tensor)[:MAX_INPUTS]
            self._batches[update] = [self._loop.peek(tensor, True) for _, tensor in inputs]
            self._is_data_parallel |= compat.is_replicated(module)

    def before_update(self) -> None:
        if self._loop.updates != PATIENCE + 2:
            return
        known = (
            [p.summary.checksum for p in peeks if p.summary] for peeks in self._batches.values()
        )
        if len(sums := [hash(tuple(checksums)) for checksums in known if checksums]) < 3:
            return
        if self._is_data_parallel:
            self._store({"checksums": sums})
        if 2 * (repeats := sum(a == b for a, b in pairwise(sums))) >= len(sums):
            message = (
                f"The model was given the same batch again in {repeats} of {len(sums) - 1} updates"
            )
            advice = "check that the loader advances, and how it and its workers are seeded"
            self._loop.report("same_batch", message, advice, is_fault=False)


def _depends_on_mode(module: nn.Module) -> bool:
    kinds = " ".join(cls.__name__ for cls in type(module).__mro__)
    if "Drop" in kinds:
        return bool(getattr(module, "p", getattr(module, "drop_prob", 1)))
    rate = getattr(module, "dropout", 0)  # as attention and recurrent layers keep it
    return getattr(module, "track_running_stats", False) or (type(rate) is float and rate > 0)
