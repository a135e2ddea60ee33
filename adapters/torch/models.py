"""Names a model's modules, and keeps a tap for each. It never keeps a model alive."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from torch import nn

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import ROOT, Site
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.taps import Tap


@dataclass(eq=False)
class Model:
    """An outermost module. `name` is the prefix of its sites, and is empty for the main model."""

    name: str
    root: Callable[[], nn.Module | None]
    counts_steps: bool
    has_run: bool = False


@dataclass(eq=False)
class Member:
    module: Callable[[], nn.Module | None]
    model: Model
    parent: "Member | None"
    tap: Tap
    located: bool = False
    """Whether the site's source is the line that calls the module, rather than its definition."""
    tracks_ops: bool = False


class Models:
    def __init__(self, runtime: Runtime, new_tap: Callable[[Site], Tap]) -> None:
        self.members: dict[int, Member] = {}
        """By the module's id, since a module may define `__eq__`. Parents come before children."""
        self.scopes_track_ops = False
        self.naming = 0
        """Rises whenever a module may have become another site."""
        self._runtime = runtime
        self._new_tap = new_tap
        self._models: list[Model] = []
        self._stale = False
        self._by_type: dict[type, list[Member]] = {}
        self._registrations = nn.modules.module.register_module_module_registration_hook(
            self._child_registered
        )

    def adopt(self, module: nn.Module, name: str, counts_steps: bool = True) -> None:
        root = compat.unwrap(module)
        inside = {id(member) for member in root.modules()}
        self._models = [m for m in self._living() if id(m.root()) not in inside]
        for model in self._models:
            if model.name == name:
                model.name = self._free_name(type(model.root()).__name__)
        self._models.append(Model(name, weakref.ref(root), counts_steps))
        self._name_all()

    def discover(self, module: nn.Module) -> None:
        """The first model with parameters gets plain names; others start with their class's."""
        root = _outermost_holder(module)
        inside = {id(member) for member in root.modules()}
        others = [model for model in self._living() if id(model.root()) not in inside]
        trained = next(root.parameters(), None) is not None
        main = trained and all(model.name for model in others)
        self.adopt(root, "" if main else self._free_name(type(root).__name__), trained)

    def knows(self, module: nn.Module) -> bool:
        return id(compat.unwrap(module)) in self.members

    def counterparts(self, module: nn.Module, holder: nn.Module) -> list[Site]:
        """The site of `module`, and the sites at its place in each other module like `holder`."""
        member, outer = self.members.get(id(module)), self.members.get(id(compat.unwrap(holder)))
        if member is None or outer is None:
            return [] if member is None else [member.tap.site]
        if not self._by_type:
            for known, instance in self.living_members():
                self._by_type.setdefault(type(instance), []).append(known)

        def path(inner: Member, top: Member) -> str | None:
            name, start = inner.tap.site.name, top.tap.site.name
            if inner is top or start == ROOT:
                return "" if inner is top else name
            return name[len(start) + 1 :] if name.startswith(f"{start}.") else None

        wanted, kind, sites = path(member, outer), type(outer.module()), [member.tap.site]
        if wanted is None or len(self._by_type.get(kind, ())) < 2:
            return sites
        for other in self._by_type.get(type(module), ()):
            top: Member | None = other
            while top is not None and not (
                type(top.module()) is kind and path(other, top) == wanted
            ):
                top = top.parent
            if top is not None:
                sites.append(other.tap.site)
        return sites

    def refresh(self) -> None:
        """Picks up modules that were added or replaced, such as by LoRA or a wrapper."""
        if self._stale:
            self._name_all()

    def fit_taps(self) -> None:
        for member, module in self.living_members():
            inherited = self.scopes_track_ops or bool(member.parent and member.parent.tracks_ops)
            member.tracks_ops = inherited or member.tap.site.standing_ops
            if not isinstance(module, compat.ScriptModule):
                member.tap.fit(module, member.tracks_ops)
            elif watch := member.tap.site.standing:
                for order in watch.orders.values():
                    order.explain("TorchScript modules take no hooks; probe the model unscripted")

    def living_members(self) -> list[tuple[Member, nn.Module]]:
        members = list(self.members.values())
        return [(member, module) for member in members if (module := member.module()) is not None]

    def close(self) -> None:
        self._registrations.remove()
        for member in list(self.members.values()):
            member.tap.remove()
        self.members = {}

    def _living(self) -> list[Model]:
        return [model for model in self._models if model.root() is not None]

    def _free_name(self, wanted: str) -> str:
        taken = {model.name for model in self._living()}
        names = (f"{wanted}_{n}" if n else wanted for n in range(len(taken) + 1))
        return next(name for name in names if name not in taken)

    def _child_registered(self, parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        if id(parent) in self.members:
            self._stale = True

    def _name_all(self) -> None:
        before, self.members, self._stale = dict(self.members), {}, False
        self.naming += 1
        self._by_type.clear()
        for model in self._living():
            if (root := model.root()) is not None:
                self._name(root, model.name, model, None, before)
        for member in before.values():
            member.tap.remove()
        self.fit_taps()

    def _name(
        self,
        module: nn.Module,
        path: str,
        model: Model,
        parent: Member | None,
        before: dict[int, Member],
    ) -> None:
        key, name = id(module), path or ROOT
        if key in self.members:  # a shared module keeps its first name
            return
        member = before.get(key)
        if member is not None and member.tap.site.name == name:
            del before[key]
            member.model, member.parent = model, parent
        else:
            site = self._runtime.sites.declare(
                name, "torch", type(module).__name__, _definition(module)
            )
            reference = weakref.ref(module, lambda _: self.members.pop(key, None))
            member = Member(reference, model, parent, self._new_tap(site))
        self.members[key] = member
        for child_name, child in module.named_children():
            child_path = f"{path}.{child_name}" if path else child_name
            self._name(compat.unwrap(child), child_path, model, member, before)


def _definition(module: nn.Module) -> str:
    with suppress(AttributeError, TypeError, ValueError):
        code = inspect.unwrap(type(module).forward).__code__
        return f"{code.co_filename}:{code.co_firstlineno}"
    return ""


def _outermost_holder(module: nn.Module) -> nn.Module:
    """A model may be entered by `forward`, `generate` or `training_step`, which run no hook."""
    for candidate in _modules_on_the_stack():
        if any(inner is module for inner in candidate.modules()):
            module = candidate
    return compat.unwrap(module)


def _modules_on_the_stack() -> Iterator[nn.Module]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # Reading `f_locals` pins a frame's values, so long-lived frames are ruled out first.
        owner, _, rest = frame.f_code.co_qualname.partition(".")
        cls = frame.f_globals.get(owner)
        is_method = isinstance(cls, type) and issubclass(cls, nn.Module)
        has_self = (is_method or "<locals>" in rest) and frame.f_code.co_varnames[:1] == ("self",)
        if has_self and isinstance(instance := frame.f_locals.get("self"), nn.Module):
            yield instance
        frame = frame.f_back
