"""What tracing learned about one graph.

A mark is an event in the graph, such as entering a module; playing the mark records the event. The
graph holds only the marks' indices, never names: Dynamo runs one graph for every module of the same
kind, and Inductor's cache serves the graph to other programs.
"""

import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from debug_agent.adapters.torch.compiled.dtensors import Sharding


@dataclass(eq=False)
class TracedSite:
    """One traced call of a site. Its `Site` is only known when the graph is called."""

    type: Literal["module", "inspect", "scope"]
    name: str
    """For a module, Dynamo's expression for it, such as `L['self']._modules['mlp']`."""
    line: str
    holder: str = ""
    """For a module, the expression for the outermost module through which it was reached."""
    armed: bool = False
    is_capturable: bool = False
    """Whether only statistics were asked for, so that its taps can stay inside a CUDA graph."""
    skip_reason: str = ""
    """Why even a recompile would not tap this site, or not all of its tensors."""


class Operand(NamedTuple):
    """A value that a mark needs. Values read from the frame can change without a recompile."""

    where: Literal["constant", "frame", "tensor", "number"]
    what: Any
    """The value, its expression, or its position among the tap's tensors."""


@dataclass(eq=False)
class Mark:
    kind: Literal["model", "enter", "leave", "note", "step"]
    site: TracedSite | None = None
    paths: tuple[str, ...] = ()
    """The paths of the tap's leading tensors; for a note, its keys."""
    operands: tuple[Operand, ...] = ()
    tapped: bool = False
    """Without a tap in the graph, a mark is played just before the next tap, or at the end."""
    is_early: bool = False
    """True if the mark is played before the graph is called."""
    inputs: dict[int, int] = field(default_factory=dict)
    """Maps a tensor's position to a graph input, if its gradient is computed outside the graph."""
    shardings: dict[int, Sharding] = field(default_factory=dict)
    """By position, the tensors that are the local parts of DTensors."""

    @property
    def tensor_kind(self) -> str:
        return "input" if self.kind == "enter" else "output"

    @property
    def gradient_kind(self) -> str:
        return "input_grad" if self.kind == "enter" else "grad"


@dataclass(eq=False)
class GraphLayout:
    code: weakref.ref[CodeType]
    sites: list[TracedSite] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    """In program order."""
    holders: tuple[str, ...] = ()
    untapped: tuple[int, ...] = ()
    with_inputs: tuple[int, ...] = ()
    was_captured: bool = False
    """Whether torch.compile has put taps of this graph into a CUDA graph."""

    def finish(self) -> None:
        self.holders = tuple(dict.fromkeys(s.holder for s in self.sites if s.holder))
        self.untapped = tuple(i for i, mark in enumerate(self.marks) if not mark.tapped)
        self.with_inputs = tuple(i for i, mark in enumerate(self.marks) if mark.inputs)
