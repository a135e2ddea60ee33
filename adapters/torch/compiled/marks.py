"""What tracing learned about one graph.

The graph itself holds only the numbers of its marks. Dynamo runs one graph for every module of the
same kind, and Inductor's cache serves it to other programs, so a name in it could be wrong.
"""

import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple


@dataclass(eq=False)
class Place:
    """One visit to a site, which is only known once the graph is called."""

    type: Literal["module", "inspect", "scope"]
    name: str
    """For a module, Dynamo's expression for it, such as `L['self']._modules['mlp']`."""
    line: str
    holder: str = ""
    """For a module, the expression for the outermost module through which it was reached."""
    armed: bool = False
    obstacle: str = ""
    """Why compiling again would not give it a tap, or not for every tensor."""


class Operand(NamedTuple):
    """A value that a mark needs. One read from the frame can change without a recompilation."""

    where: Literal["constant", "frame", "tensor", "number"]
    what: Any
    """The value, its expression, or its position among the tap's tensors."""


@dataclass(eq=False)
class Mark:
    kind: Literal["model", "enter", "leave", "note", "step"]
    place: Place | None = None
    paths: tuple[str, ...] = ()
    """Of the tap's first tensors; for a note, its keys."""
    operands: tuple[Operand, ...] = ()
    tapped: bool = False
    """Without a tap in the graph, a mark is played just before the next tap, or at the end."""
    leads: bool = False
    """Whether it is played before the graph is called."""
    inputs: dict[int, int] = field(default_factory=dict)
    """For a tensor whose gradient is made outside the graph, which input of the graph it is."""

    @property
    def tensor_kind(self) -> str:
        return "input" if self.kind == "enter" else "output"

    @property
    def gradient_kind(self) -> str:
        return "input_grad" if self.kind == "enter" else "grad"


@dataclass(eq=False)
class Layout:
    code: weakref.ref[CodeType]
    places: list[Place] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    """In the order of the program."""
    holders: tuple[str, ...] = ()
    untapped: tuple[int, ...] = ()
    with_inputs: tuple[int, ...] = ()

    def finish(self) -> None:
        self.holders = tuple(dict.fromkeys(place.holder for place in self.places if place.holder))
        self.untapped = tuple(i for i, mark in enumerate(self.marks) if not mark.tapped)
        self.with_inputs = tuple(i for i, mark in enumerate(self.marks) if mark.inputs)
