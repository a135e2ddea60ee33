"""Says how one graph differs from another, from their HLO text."""

import re
from collections import Counter
from typing import NamedTuple

from debug_agent.adapters.torch_xla.causes import LIBRARY
from debug_agent.adapters.torch_xla.reductions import NAMESPACE

MAX_DESCRIPTION_CHARS = 160

_INSTRUCTION = re.compile(r"\s+(ROOT )?%\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)((?:, .*)?)")
_LAYOUT = re.compile(r"(?<=\])\{[^{}]*\}")
_REFERENCE = re.compile(r", \w+=(?:%[^\s,]+|\{%[^{}]*\})")
_SOURCE = re.compile(r'source_file="((?:[^"\\]|\\.)*)" source_line=(\d+)')


class Op(NamedTuple):
    code: str
    detail: str
    """Its type, and its attributes or literal. Operands are left out: they are numbered."""
    source: str

    def __str__(self) -> str:
        return f"{self.code} {self.detail}"[:MAX_DESCRIPTION_CHARS]


class Outline(NamedTuple):
    ops: list[Op]
    outputs: int


def outline(hlo: str) -> Outline:
    """The ops of the entry computation in order, without those that probes added."""
    ops, outputs = [], 0
    for line in hlo.partition("\nENTRY ")[2].splitlines()[1:]:
        instruction, _, metadata = line.partition(", metadata={")
        if (found := _INSTRUCTION.fullmatch(instruction)) is None:
            continue
        root, shape, code, operands, attributes = found.groups()
        if root:
            outputs = operands.count("%")
        elif f'op_type="{NAMESPACE}' not in metadata:
            literal = f" {operands}" if code == "constant" else ""
            detail = _LAYOUT.sub("", shape) + literal + _REFERENCE.sub("", attributes)
            source = _SOURCE.search(metadata)
            code = "input" if code == "parameter" else code
            ops.append(Op(code, detail, ":".join(source.groups()) if source else ""))
    return Outline(ops, outputs)


def describe_change(old: Outline, new: Outline) -> list[str]:
    """A few lines; none if the two have the same ops and number of outputs."""
    removed, added = _surplus(old.ops, new.ops), _surplus(new.ops, old.ops)
    if not (removed or added):
        if [op[:2] for op in old.ops] != [op[:2] for op in new.ops]:
            return ["the same ops come in another order"]
        if old.outputs != new.outputs:
            return [f"it computes {new.outputs} live tensors, not {old.outputs}"]
        return []
    # A constant that changes with other ops is mostly their size, and says less than they do.
    changed = sorted(added or removed, key=lambda op: op.code == "constant")
    own = next((op for op in changed if op.source and not LIBRARY.holds(op.source)), changed[0])
    lines = []
    for op in dict.fromkeys([changed[0], own]):
        kin = [other for other in removed if added and other.code == op.code]
        before = next(
            (other for other in kin if other.source == op.source), kin[0] if kin else None
        )
        what = f"{before} is now {op}" if before else f"{op} is {'new' if added else 'gone'}"
        lines.append(what + (f", at {op.source}" if op.source else ""))
    return [*lines, f"{len(added)} of its {len(new.ops)} ops are new, and {len(removed)} are gone"]


def _surplus(ops: list[Op], others: list[Op]) -> list[Op]:
    """Those of `ops` with no equal in `others`; equals from the same line are paired first."""
    for fields in (3, 2):
        unpaired, left, rest = Counter(op[:fields] for op in others), [], []
        for op in ops:
            unpaired[op[:fields]] -= 1
            if unpaired[op[:fields]] < 0:
                left.append(op)
        for op in others:
            if unpaired[op[:fields]] > 0:
                unpaired[op[:fields]] -= 1
                rest.append(op)
        ops, others = left, rest
    return ops
