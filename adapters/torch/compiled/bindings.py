"""Resolves each `TracedSite` of a graph to a `Site`, using the modules in the calling frame."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from debug_agent.adapters.sdk import Site, Sites, WeakKeys, scopes
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.arming import Arming
from debug_agent.adapters.torch.compiled.marks import GraphLayout, TracedSite
from debug_agent.adapters.torch.modules.models import Member, Models

MAX_BINDINGS = 4096


@dataclass(frozen=True)
class Binding:
    sites: dict[TracedSite, Site]
    members: dict[TracedSite, Member]
    holders: list[weakref.ref[nn.Module]]
    names_version: int


class Bindings:
    def __init__(self, sites: Sites, models: Models, arming: Arming) -> None:
        self._sites = sites
        self._models = models
        self._arming = arming
        self._known: WeakKeys[GraphLayout, dict[tuple[object, ...], Binding]]
        self._known = WeakKeys()

    def find(self, layout: GraphLayout, scope: dict[str, Any]) -> Binding:
        self._models.refresh()
        holders = [compat.evaluate(holder, scope) for holder in layout.holders]
        key = (scopes.prefix.get(), *map(id, holders))
        known = self._known.setdefault(layout, {})
        binding = known.get(key)
        if (
            binding is None
            or binding.names_version != self._models.names_version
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
                if layout in self._known and binding.names_version == self._models.names_version:
                    self._review(layout, binding)

    def _review(self, layout: GraphLayout, binding: Binding) -> None:
        if not self._arming.review(layout, binding.sites):
            for other in [other for other in self._known if other.code() is layout.code()]:
                del self._known[other]

    def _bind(
        self, layout: GraphLayout, scope: dict[str, Any], holders: list[nn.Module]
    ) -> Binding:
        models = self._models
        for holder in holders:
            if self._sites.discovers and not models.knows(holder):
                models.discover(holder)
        sites, members = {}, {}
        for traced in layout.sites:
            if traced.type != "module":
                framework = "python" if traced.type == "scope" else "torch"
                name = scopes.prefix.get() + traced.name
                sites[traced] = self._sites.declare(name, framework, traced.type, traced.line)
            elif member := models.members.get(id(compat.evaluate(traced.name, scope))):
                sites[traced], members[traced] = member.hooks.site, member
                if traced.line and not member.call_order:
                    models.locate(member, traced.line)
        return Binding(
            sites, members, [weakref.ref(holder) for holder in holders], models.names_version
        )
