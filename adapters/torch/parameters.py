"""Weights, their gradients, and optimizer state."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters.core.probes import Order, ProbeState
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
        self._weighed: set[tuple[Site, str]] = set()

    def weigh(self, optimizers: list[Optimizer]) -> None:
        """Measures the weights that this step starts from, and that have not been measured yet."""
        for target in self._targets("weight"):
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
        if targets := list(self._targets("weight_grad")):
            held = held_by(optimizer).difference(self._hooks)
            for target in targets:
                if id(target.parameter) in held and target.parameter.grad is not None:
                    self._measure(target, "weight_grad", "backward", target.parameter.grad)

    def state(self, optimizer: Optimizer) -> None:
        for target in self._targets("optimizer_state"):
            for key, tensor in leaves(optimizer.state.get(target.parameter), Tensor):
                inner = target._replace(path=f"{target.path}.{key}")
                self._measure(inner, "optimizer_state", "backward", tensor)

    def end_step(self) -> None:
        self._weighed.clear()
        while self._hooks:
            for handle in self._hooks.popitem()[1]:
                handle.remove()

    def _accumulated(self, target: _Target, parameter: Tensor) -> None:
        with self._runtime.guard:
            if parameter.grad is not None:
                self._measure(target, "weight_grad", "backward", parameter.grad)

    def _measure(self, target: _Target, kind: str, phase: str, tensor: Tensor) -> None:
        order, site, path, _ = target
        call = self._runtime.clock.moment.next_call(site.name, f"{kind} {path}")
        self._measurer.tensor(order, site, kind, path, phase, call, tensor)

    def _targets(self, kind: str) -> Iterator[_Target]:
        if not any(kind in state.probe.tensors for state in self._runtime.sites.probes):
            return
        served: defaultdict[int, set[ProbeState]] = defaultdict(set)
        found = []
        for member, module in reversed(self._models.living_members()):
            site = member.tap.site
            if site.watch is None or (order := site.watch.orders.get(kind)) is None:
                continue
            for path, parameter in reversed(list(module.named_parameters())):
                left = tuple(state for state in order.probes if state not in served[id(parameter)])
                if left and not nn.parameter.is_lazy(parameter):
                    served[id(parameter)].update(left)
                    own = order if left == order.probes else Order.of(left)
                    found.append(_Target(own, site, compat.plain_path(path), parameter))
        yield from reversed(found)


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
