"""Says how one graph differs from another, from their HLO text."""

import re
from collections import Counter
from typing import NamedTuple

from debug_agent.adapters.sdk import is_ours
from debug_agent.adapters.torch_xla.frames import LIBRARY
from debug_agent.adapters.torch_xla.reductions import NAMESPACE

MAX_DESCRIPTION_CHARS = 160

_INSTRUCTION = re.compile(r"\s+(ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)((?:, .*)?)")
_OPERAND = re.compile(r"%[^\s,]+")
_LAYOUT = re.compile(r"(?<=\])\{[^{}]*\}")
_REFERENCE = re.compile(r", \w+=(?:%[^\s,]+|\{%[^{}]*\})")
_SOURCE = re.compile(r'source_file="((?:[^"\\]|\\.)*)" source_line=(\d+)')


class HloOp(NamedTuple):
    code: str
    detail: str
    """The type, and attributes or literal. Not the operands: their numbers vary by graph."""
    source: str

    def __str__(self) -> str:
        return f"{self.code} {self.detail}"[:MAX_DESCRIPTION_CHARS]


class Outline(NamedTuple):
    ops: list[HloOp]
    outputs: int


def outline(hlo: str) -> Outline:
    """The ops of the entry computation in order, without those that probes added.

    An input's source is wherever it was first touched, which may be in a layer or in a probe. It
    is then given the first line of the user's that depends on it.
    """
    ops, outputs = [], 0
    used_at: dict[str, str] = {}
    for line in reversed(hlo.partition("\nENTRY ")[2].splitlines()[1:]):
        instruction, _, metadata = line.partition(", metadata={")
        if (found := _INSTRUCTION.fullmatch(instruction)) is None:
            continue
        root, name, shape, code, operands, attributes = found.groups()
        if root:
            outputs = operands.count("%")
        elif f'op_type="{NAMESPACE}' not in metadata:
            literal = f" {operands}" if code == "constant" else ""
            detail = _LAYOUT.sub("", shape) + literal + _REFERENCE.sub("", attributes)
            source = ":".join(place.groups()) if (place := _SOURCE.search(metadata)) else ""
            users_line = source if source and not LIBRARY.holds(source) else used_at.get(name, "")
            if users_line:
                used_at.update(dict.fromkeys(_OPERAND.findall(operands), users_line))
            if is_ours(source) or (code == "parameter" and users_line):
                source = users_line
            ops.append(HloOp("input" if code == "parameter" else code, detail, source))
    return Outline(ops[::-1], outputs)


def describe_change(old: Outline, new: Outline) -> list[str]:
    """A few lines; none if the two have the same ops and number of outputs."""
    removed, added = _surplus(old.ops, new.ops), _surplus(new.ops, old.ops)
    if not (removed or added):
        if [op[:2] for op in old.ops] != [op[:2] for op in new.ops]:
            return ["the same ops come in another order"]
        if old.outputs != new.outputs:
            return [f"it computes {new.outputs} live tensors, not {old.outputs}"]
        return []
    # List constants last: a changed constant is usually just the size of another changed op.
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


def _surplus(ops: list[HloOp], others: list[HloOp]) -> list[HloOp]:
    """The `ops` with no match in `others`. Ops from the same source line are matched first."""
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
