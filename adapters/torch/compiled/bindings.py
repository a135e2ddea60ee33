"""Finds the sites of a graph's places, from the modules in the frame that calls the graph."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from debug_agent.adapters.core import scopes
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.arming import Arming
from debug_agent.adapters.torch.compiled.marks import Layout, Place
from debug_agent.adapters.torch.models import Member, Models

MAX_BINDINGS = 4096


@dataclass(frozen=True)
class Binding:
    sites: dict[Place, Site]
    members: dict[Place, Member]
    holders: list[weakref.ref[nn.Module]]
    naming: int


class Bindings:
    def __init__(self, runtime: Runtime, models: Models, arming: Arming) -> None:
        self._runtime = runtime
        self._models = models
        self._arming = arming
        self._known: weakref.WeakKeyDictionary[Layout, dict[tuple[object, ...], Binding]]
        self._known = weakref.WeakKeyDictionary()

    def find(self, layout: Layout, scope: dict[str, Any]) -> Binding:
        self._models.refresh()
        holders = [compat.evaluate(holder, scope) for holder in layout.holders]
        key = (scopes.prefix.get(), *map(id, holders))
        known = self._known.setdefault(layout, {})
        binding = known.get(key)
        if (
            binding is None
            or binding.naming != self._models.naming
            or any(holder() is None for holder in binding.holders)  # its id has been reused
        ):
            if len(known) >= MAX_BINDINGS:
                known.clear()
            binding = known[key] = self._bind(layout, scope, holders)
            self._review(layout, binding)
        return binding

    def review(self) -> None:
        for layout, known in list(self._known.items()):
            for binding in list(known.values()):
                if layout in self._known and binding.naming == self._models.naming:
                    self._review(layout, binding)

    def _review(self, layout: Layout, binding: Binding) -> None:
        if not self._arming.review(layout, binding.sites):
            for other in [other for other in self._known if other.code() is layout.code()]:
                del self._known[other]

    def _bind(self, layout: Layout, scope: dict[str, Any], holders: list[nn.Module]) -> Binding:
        runtime, models = self._runtime, self._models
        for holder in holders:
            if runtime.discovers and not models.knows(holder):
                models.discover(holder)
        sites, members = {}, {}
        for place in layout.places:
            if place.type != "module":
                framework = "python" if place.type == "scope" else "torch"
                name = scopes.prefix.get() + place.name
                sites[place] = runtime.sites.declare(name, framework, place.type, place.line)
            elif member := models.members.get(id(compat.evaluate(place.name, scope))):
                sites[place], members[place] = member.tap.site, member
                if place.line and not member.located:
                    member.located, member.tap.site.source = True, place.line
        return Binding(sites, members, [weakref.ref(holder) for holder in holders], models.naming)
