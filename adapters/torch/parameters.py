"""Weights, their gradients, and optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters.core.probes import JUDGED_HERE, Order, ProbeState
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import Measurer
from debug_agent.adapters.torch.models import Models


class _Target(NamedTuple):
    order: Order
    site: Site
    path: str
    parameter: nn.Parameter


class Parameters:
    """A probe gets each parameter once, at the innermost of its sites that holds it."""

    def __init__(self, runtime: Runtime, models: Models, measurer: Measurer) -> None:
        self._runtime = runtime
        self._models = models
        self._measurer = measurer
        self._hooks: dict[int, list[RemovableHandle]] = {}
        self._modules: dict[Site, Callable[[], nn.Module | None]] = {}
        self._weighed: set[tuple[Site, str]] = set()
        measurer.suspects.weights_of = self._weights_of

    def weigh(self, optimizers: list[Optimizer]) -> None:
        """Measures the weights that this step starts from, and that have not been measured yet."""
        for target in self._targets("weight", lambda s: not _waits_for_update(s, bool(optimizers))):
            if (target.site, target.path) not in self._weighed:
                self._weighed.add((target.site, target.path))
                self._measure(target, "weight", "forward", target.parameter)
        if targets := list(self._targets("weight_grad")):
            # Without an optimizer, no later moment is sure to come before the gradient is zeroed.
            served = {key for optimizer in optimizers for key in held_by(optimizer)}
            served.update(self._hooks)
            for target in targets:
                parameter = target.parameter
                if id(parameter) not in served and parameter.requires_grad and parameter.is_leaf:
                    hook = partial(self._accumulated, target)
                    handle = parameter.register_post_accumulate_grad_hook(hook)
                    self._hooks.setdefault(id(parameter), []).append(handle)

    def gradients(self, optimizer: Optimizer) -> None:
        """As the optimizer sees them: accumulated, averaged over ranks, unscaled and clipped."""
        self._gradients(optimizer, lambda state: not _sees_it_in_the_weights(state))

    def updated(self, optimizer: Optimizer) -> None:
        """The optimizer has run: its state, and for rules, the new weights."""
        if targets := list(self._targets("weight", lambda state: _waits_for_update(state, True))):
            held = held_by(optimizer)
            for target in targets:
                if id(target.parameter) in held:
                    self._measure(target, "weight", "backward", target.parameter)
            if self._runtime.judge.alert:
                self._gradients(optimizer, _sees_it_in_the_weights)
        for target in self._targets("optimizer_state"):
            for key, tensor in leaves(optimizer.state.get(target.parameter), Tensor):
                inner = target._replace(path=f"{target.path}.{key}")
                self._measure(inner, "optimizer_state", "backward", tensor)

    def end_step(self) -> None:
        self._weighed.clear()
        self._modules.clear()
        while self._hooks:
            for handle in self._hooks.popitem()[1]:
                handle.remove()

    def _gradients(self, optimizer: Optimizer, wanted: Callable[[ProbeState], bool]) -> None:
        if targets := list(self._targets("weight_grad", wanted)):
            held = held_by(optimizer).difference(self._hooks)
            for target in targets:
                if id(target.parameter) in held and target.parameter.grad is not None:
                    self._measure(target, "weight_grad", "backward", target.parameter.grad)

    def _weights_of(self, site: Site) -> list[tuple[str, Tensor]]:
        if site not in self._modules:
            self._modules = {m.tap.site: m.module for m, _ in self._models.living_members()}
        module = self._modules.setdefault(site, lambda: None)()
        named = [] if module is None else module.named_parameters()
        return [(compat.plain_path(path), p) for path, p in named if not nn.parameter.is_lazy(p)]

    def _accumulated(self, target: _Target, parameter: Tensor) -> None:
        with self._runtime.guard:
            if parameter.grad is not None:
                self._measure(target, "weight_grad", "backward", parameter.grad)

    def _measure(self, target: _Target, kind: str, phase: str, tensor: Tensor) -> None:
        order, site, path, _ = target
        call = self._runtime.clock.moment.next_call(site.name, f"{kind} {path}")
        self._measurer.tensor(order, site, kind, path, phase, call, tensor)

    def _targets(
        self, kind: str, wanted: Callable[[ProbeState], bool] = lambda state: True
    ) -> Iterator[_Target]:
        states = {s for s in self._runtime.sites.probes if kind in s.probe.tensors and wanted(s)}
        if not states:
            return
        served: defaultdict[int, set[ProbeState]] = defaultdict(set)
        found = []
        for member, module in reversed(self._models.living_members()):
            site = member.tap.site
            if site.watch is None or (order := site.watch.orders.get(kind)) is None:
                continue
            for path, parameter in reversed(list(module.named_parameters())):
                left = tuple(
                    s for s in order.probes if s in states and s not in served[id(parameter)]
                )
                if left and not nn.parameter.is_lazy(parameter):
                    served[id(parameter)].update(left)
                    own = order if left == order.probes else Order.of(left, kind)
                    found.append(_Target(own, site, compat.plain_path(path), parameter))
        yield from reversed(found)


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _waits_for_update(state: ProbeState, has_optimizer: bool) -> bool:
    """Without an optimizer, weights do not change, and a NaN in one shows in its output."""
    when = state.rule.when if state.rule else ""
    return when == "nonfinite" or (when in JUDGED_HERE and has_optimizer)


def _sees_it_in_the_weights(state: ProbeState) -> bool:
    """A gradient that is not finite spoils its weight, so one pass over the two is enough."""
    return (
        state.rule is not None and state.rule.when == "nonfinite" and "weight" in state.rule.tensors
    )
