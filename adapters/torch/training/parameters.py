"""Weights, their gradients and updates, optimizer state, and buffers."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import shards
from debug_agent.adapters.torch.measure.shards import Parts
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.native._visits import Visits
from debug_agent.adapters.torch.training.events import Subscriber
from debug_agent.adapters.torch.training.ties import Ties

MAX_CACHED_CHOICES = 64
UNTIED = "an optimizer keeps state for tensors that cannot be tied to the parameters of a model"


class Target(NamedTuple):
    """A parameter is looked up in its module each time, since FSDP swaps one for another."""

    request: sdk.TensorRequest
    site: sdk.Site
    path: str
    owner: Callable[[], nn.Module | None]
    name: str


class Parameters(Subscriber):
    """A probe gets each parameter once, at the innermost of its sites that holds it."""

    def __init__(
        self,
        runtime: sdk.Runtime,
        models: Models,
        ties: Ties,
        visits: Visits,
        together: Callable[[], AbstractContextManager[None]],
        optimizers: Callable[[], list[Optimizer]],
    ) -> None:
        self.optimizers = optimizers
        """Returns the optimizers that are known."""
        self._together = together
        self._sites, self._steps, self._requests = runtime.sites, runtime.steps, runtime.tensors
        self._models = models
        self._ties = ties
        self._visits = visits
        self._targets: dict[tuple[object, ...], list[Target]] = {}
        self._hooks: list[tuple[Target, int, RemovableHandle]] = []
        """Gradient hooks on the parameters that no optimizer holds, with each parameter's id."""
        self._recorded: set[tuple[sdk.Site, str, sdk.Probes]] = set()
        self._before_update: dict[int, list[tuple[Target, Tensor, Tensor | Parts]]] = {}
        """By the id of a running optimizer: weights, with copies from which `update` is found."""
        self._first_buffers: sdk.WeakKeys[sdk.ProbeState, int] = sdk.WeakKeys()
        """For a `nonfinite` rule, the `names_version` at which it saw the buffers start."""
        self._examined: sdk.WeakKeys[Optimizer, bool] = sdk.WeakKeys()
        """Whether all of an optimizer's state belongs to parameters that we know."""

    def training_began(self, model: nn.Module) -> None:
        if self._steps.in_step:  # found after the step's other weights were measured
            self.step_began()

    def step_began(self) -> None:
        """Measures the weights that this step starts from, and that have not been measured yet."""
        if not (self._sites.kinds or self._hooks):
            return
        optimizers = self.optimizers()
        tied = self._ties.now()
        found = self.find("weight", lambda state: _is_read_at_start(state, optimizers))
        if optimizers and (waiting := self.find("weight", _judges_every_weight)):
            # No update will come for a weight that no optimizer holds.
            held = tied.served_by(optimizers)
            found += [(target, weight) for target, weight in waiting if id(weight) not in held]
        self.measure([(t, tied.value(w)) for t, w in self._new(found)], "weight", "forward")
        self._hook_gradients(optimizers)
        # `nonfinite` sees the buffers once as they start, to tell masks from those that turn bad.
        version, first = self._models.names_version, self._first_buffers
        buffers = self.find("buffer", lambda s: not _is_nonfinite(s) or first.get(s) != version)
        first.update((s, version) for target, _ in buffers for s in target.request.probes)
        self.measure(self._new(buffers), "buffer", "forward")

    def gradients_final(self, optimizer: Optimizer) -> None:
        """Records `weight_grad`: accumulated, averaged over ranks, unscaled and clipped."""
        self._gradients(optimizer, lambda state: not _can_skip_weight_grad(state))

    def before_optimizer(self, optimizer: Optimizer) -> None:
        replicas, changing = self.find("weight", _compares_replicas), self.find("update")
        tied = self._ties.now()
        held = tied.held_by(optimizer) if replicas or changing else ()
        self.measure([(t, w) for t, w in replicas if id(w) in held], "weight", "forward")
        if changing:
            with compat.grad_mode(False):
                copies = [(t, w, _copy(tied.master(w))) for t, w in changing if id(w) in held]
            self._before_update[id(optimizer)] = copies

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._record_buffers()

    def _record_buffers(self) -> None:
        """For `nonfinite`: the buffers as the step leaves them, even if its update is skipped."""
        found = self.find("buffer", _is_nonfinite)
        self.measure([(t, b) for t, b in found if b.is_floating_point()], "buffer", "backward")

    def after_optimizer(self, optimizer: Optimizer, has_gradients: bool) -> None:
        """Records the optimizer's state, the updates, and the new weights that rules judge."""
        tied = self._ties.now()
        if found := self.find("weight", lambda state: _waits_for_update(state, [optimizer])):
            held = tied.held_by(optimizer)
            weights = [(t, tied.master(w)) for t, w in found if id(w) in held]
            self.measure(weights, "weight", "backward")
            if self._requests.measure_inputs and has_gradients:
                self._gradients(optimizer, _can_skip_weight_grad)
        if found := self.find("optimizer_state"):
            held = tied.held_by(optimizer)
            state = [
                (target._replace(path=f"{target.path}.{key}"), tensor)
                for target, weight in found
                if id(weight) in held
                for key, tensor in tied.state(weight, optimizer)
            ]
            self.measure(state, "optimizer_state", "backward")
            if not state and not self._is_tied_up(optimizer):
                explain_missing(self._sites, UNTIED, "optimizer_state")
        if copies := self._before_update.pop(id(optimizer), None):
            with compat.grad_mode(False):
                changes = [(t, _change(old, tied.master(w))) for t, w, old in copies]
            self.measure(changes, "update", "backward")
        self._record_buffers()

    def weights_of(self, site: sdk.Site) -> Iterator[tuple[str, Tensor]]:
        module = self._models.module_at(site)
        named = () if module is None else module.named_parameters()
        for path, weight in named:
            if not (nn.parameter.is_lazy(weight) or compat.is_partitioned(weight)):
                yield compat.plain_path(path), weight

    def step_ended(self) -> None:
        self._recorded.clear()
        self._before_update.clear()

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop()[2].remove()

    def _is_tied_up(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._examined:
            known = {id(weight) for root in self._models.roots() for weight in root.parameters()}
            known |= self._ties.now().masters()
            self._examined[optimizer] = known.issuperset(map(id, optimizer.state))
        return self._examined[optimizer]

    def _new(self, found: list[tuple[Target, Tensor]]) -> list[tuple[Target, Tensor]]:
        """The tensors of `found` that this step has not measured yet."""
        keys = [(target.site, target.path, target.request.probes) for target, _ in found]
        new = [pair for key, pair in zip(keys, found, strict=True) if key not in self._recorded]
        self._recorded.update(keys)
        return new

    def _hook_gradients(self, optimizers: list[Optimizer]) -> None:
        """Hooks the weights that no optimizer holds. Their gradients may be zeroed at any time."""
        found = self.find("weight_grad")
        served = self._ties.now().served_by(optimizers) if found else ()
        found = [(t, p) for t, p in found if id(p) not in served and p.requires_grad and p.is_leaf]
        found = [(t, p) for t, p in found if not hasattr(p, "main_grad")]
        if len(found) == len(self._hooks) and all(
            target is old and id(parameter) == key and handle.hooks_dict_ref() is not None
            for (target, parameter), (old, key, handle) in zip(found, self._hooks, strict=True)
        ):
            return
        self.remove_hooks()
        for target, parameter in found:
            slot = target.site.slots["weight_grad", target.path, "backward"]
            hook = partial(self._visits.record_gradient_of, target.request, target.site, slot)
            handle = parameter.register_post_accumulate_grad_hook(hook)
            self._hooks.append((target, id(parameter), handle))

    def _gradients(self, optimizer: Optimizer, wanted: Callable[[sdk.ProbeState], bool]) -> None:
        if found := self.find("weight_grad", wanted):
            tied = self._ties.now()
            held = tied.held_by(optimizer).difference(key for _, key, _ in self._hooks)
            gradients = [(t, tied.gradient(w)) for t, w in found if id(w) in held]
            self.measure([(t, g) for t, g in gradients if g is not None], "weight_grad", "backward")

    def measure(
        self, found: Sequence[tuple[Target, Tensor | Parts]], kind: str, phase: str
    ) -> None:
        if found:
            with self._together():
                for (request, site, path, _, _), tensor in found:
                    self._visits.record_next(request, site, site.slots[kind, path, phase], tensor)

    def find(
        self, kind: str, wanted: Callable[[sdk.ProbeState], bool] = lambda state: True
    ) -> list[tuple[Target, Tensor]]:
        if kind not in self._sites.kinds:
            return []
        states = frozenset(s for s in self._sites.reading if kind in s.probe.tensors and wanted(s))
        if not states:
            return []
        key = (
            kind,
            states,
            self._models.names_version,
            self._models.parameter_changes,
            self._ties.changes,
        )
        if (targets := self._targets.get(key)) is None:
            if len(self._targets) >= MAX_CACHED_CHOICES:
                self._targets.clear()
            targets = self._targets[key] = list(self._choose(kind, states))[::-1]
        tensors_of = compat.buffers_of if kind == "buffer" else compat.parameters_of
        return [
            (target, parameter)
            for target in targets
            if (owner := target.owner()) is not None
            and (parameter := tensors_of(owner).get(target.name)) is not None
            and type(parameter) not in (nn.UninitializedParameter, nn.UninitializedBuffer)
        ]

    def _choose(self, kind: str, states: frozenset[sdk.ProbeState]) -> Iterator[Target]:
        """Goes from the last module to the first, and so sees children before their parents."""
        served: defaultdict[int, set[sdk.ProbeState]] = defaultdict(set)
        requests: dict[sdk.Probes, sdk.TensorRequest] = {}
        tied = self._ties.now()
        for member, module in reversed(self._models.living_members()):
            site = member.hooks.site
            if site.request is None or (asked := site.request.tensors.get(kind)) is None:
                continue
            named = module.named_buffers() if kind == "buffer" else module.named_parameters()
            for path, parameter in reversed(list(named)):
                done = served[id(parameter)]
                is_replicated = member.model.is_replicated or tied.is_replicated(parameter)
                if not (is_replicated or shards.has_replicas(parameter, member.model.stages or 1)):
                    done.update(filter(_compares_replicas, states))
                if left := tuple(s for s in asked.probes if s in states and s not in done):
                    done.update(left)
                    if left not in requests:
                        requests[left] = sdk.TensorRequest(left, kind)
                    inner, _, name = path.rpartition(".")
                    owner = weakref.ref(compat.submodule(module, inner))
                    yield Target(requests[left], site, compat.plain_path(path), owner, name)


def explain_missing(sites: sdk.Sites, reason: str, *kinds: str) -> None:
    """Has `status` say why probes do not get these kinds of tensor."""
    asking = (s for s in sites.due if any(kind in s.probe.tensors for kind in kinds))
    sdk.explain_skip((s for s in asking if not _can_skip_weight_grad(s)), reason)


def _copy(value: Tensor | Parts) -> Tensor | Parts:
    if isinstance(value, Parts):
        return Parts((part.clone(), shard) for part, shard in value)
    return value.clone()


def _change(old: Tensor | Parts, new: Tensor | Parts) -> Tensor | Parts:
    """Overwrites `old` with the difference."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.neg_().add_(new)
    for (before, _), (after, _) in zip(old, new, strict=True):
        before.neg_().add_(after)
    return old


def _waits_for_update(state: sdk.ProbeState, optimizers: list[Optimizer]) -> bool:
    """Whether a rule reads the weights after the update. `nonfinite` waits even with no optimizer,
    since a NaN in a weight that never changes shows in its module's output."""
    rule = state.rule
    return bool(rule and (rule.when == "nonfinite" or (rule.judges_new_weights and optimizers)))


def _judges_every_weight(state: sdk.ProbeState) -> bool:
    """Whether a rule also needs the weights that no optimizer updates. `nonfinite` does not."""
    return bool(state.rule and state.rule.kind.reads_statistics and state.rule.when != "nonfinite")


def _can_skip_weight_grad(state: sdk.ProbeState) -> bool:
    """Whether a rule can skip `weight_grad`, since a NaN or inf there spoils the new weight too."""
    return (
        state.rule is not None and state.rule.when == "nonfinite" and "weight" in state.rule.tensors
    )


def _is_read_at_start(state: sdk.ProbeState, optimizers: list[Optimizer]) -> bool:
    return not (_waits_for_update(state, optimizers) or _compares_replicas(state))


def _compares_replicas(state: sdk.ProbeState) -> bool:
    """Such a rule reads just before the update: between steps, a rank may swap in other weights."""
    return state.rule is not None and state.rule.known_replicas


def _is_nonfinite(state: sdk.ProbeState) -> bool:
    return state.rule is not None and state.rule.when == "nonfinite"
