"""Reads each op's location out of MLIR bytecode. torch_xla ships no MLIR bindings to do it."""

from typing import NamedTuple

MAGIC = b"ML\xefR"
VERSIONS = (5, 6)

_STRINGS, _DIALECTS, _ATTRIBUTES, _ATTRIBUTE_SIZES, _IR = range(5)
_STRING_ATTRIBUTE, _FUSED, _NAMED = 2, 12, 14  # codes of the builtin dialect
_HAS_ATTRIBUTES, _HAS_RESULTS, _HAS_OPERANDS, _HAS_SUCCESSORS = 1, 2, 4, 8
_HAS_REGIONS, _HAS_USE_ORDERS, _HAS_PROPERTIES = 16, 32, 64


class Operation(NamedTuple):
    names: list[str]
    """The names in its location: one, or several if ops were merged."""
    children: list["Operation"]


class _Reader:
    def __init__(self, data: memoryview, at: int = 0, end: int | None = None) -> None:
        self.data, self.at, self.end = data, at, len(data) if end is None else end

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def number(self) -> int:
        """The first byte's trailing zeros say how many more follow."""
        first = self.data[self.at]
        size = (first & -first).bit_length() or 9
        value = int.from_bytes(self.take(size).rest(), "little")
        return value >> min(size, 8)

    def flagged(self) -> tuple[int, int]:
        return divmod(self.number(), 2)

    def numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]

    def take(self, size: int) -> "_Reader":
        self.at += size
        return _Reader(self.data, self.at - size, self.at)

    def rest(self) -> memoryview:
        return self.data[self.at : self.end]

    def section(self) -> tuple[int, "_Reader"]:
        aligned, kind = divmod(self.byte(), 128)
        size = self.number()
        if aligned:
            alignment = self.number()
            self.at += -self.at % alignment
        return kind, self.take(size)


def read_module(bytecode: bytes) -> Operation:
    """The module, whose children are its functions."""
    reader = _Reader(memoryview(bytecode), len(MAGIC))
    if not bytecode.startswith(MAGIC) or reader.number() not in VERSIONS:
        raise ValueError("this torch_xla writes a StableHLO bytecode that debug-agent cannot read")
    reader.at = bytecode.index(0, reader.at) + 1  # the producer's name
    sections = {}
    while reader.at < reader.end:
        kind, sections[kind] = reader.section()
    return _Module(sections).block(sections[_IR])[0]


class _Module:
    def __init__(self, sections: dict[int, _Reader]) -> None:
        text = sections[_STRINGS]
        self._strings = [text.take(size).rest()[:-1] for size in reversed(text.numbers())]
        builtin = self._dialects(sections[_DIALECTS]).index(b"builtin")
        sizes, self._attributes = sections[_ATTRIBUTE_SIZES], list[memoryview | None]()
        count, _types = sizes.number(), sizes.number()
        while len(self._attributes) < count:
            dialect = sizes.number()
            for size, is_binary in (divmod(entry, 2) for entry in sizes.numbers()):
                data = sections[_ATTRIBUTES].take(size).rest()
                self._attributes.append(data if is_binary and dialect == builtin else None)

    def block(self, reader: _Reader) -> list[Operation]:
        count, has_arguments = reader.flagged()
        if has_arguments:
            for _ in range(arguments := reader.number()):
                _type, has_location = reader.flagged()
                if has_location:
                    reader.number()
            if reader.byte():
                _skip_use_orders(reader, arguments)
        return [self._operation(reader) for _ in range(count)]

    def _operation(self, reader: _Reader) -> Operation:
        _name, parts, location = reader.number(), reader.byte(), reader.number()
        for part in (_HAS_ATTRIBUTES, _HAS_PROPERTIES):
            if parts & part:
                reader.number()
        results, _operands, _successors = (
            reader.numbers() if parts & part else []
            for part in (_HAS_RESULTS, _HAS_OPERANDS, _HAS_SUCCESSORS)
        )
        if parts & _HAS_USE_ORDERS:
            _skip_use_orders(reader, len(results))
        children = []
        if parts & _HAS_REGIONS:
            regions, isolated = reader.flagged()
            inner = reader.section()[1] if isolated else reader
            for _ in range(regions):
                if blocks := inner.number():
                    inner.number()  # how many values the region defines
                for _ in range(blocks):
                    children += self.block(inner)
        return Operation(self._names(location), children)

    def _names(self, attribute: int) -> list[str]:
        if (data := self._attributes[attribute]) is None:
            return []
        reader = _Reader(data)
        code = reader.number()
        if code == _STRING_ATTRIBUTE:
            return [bytes(self._strings[reader.number()]).decode(errors="replace")]
        inner = reader.numbers() if code == _FUSED else [reader.number()] if code == _NAMED else []
        return [name for index in inner for name in self._names(index)]

    def _dialects(self, reader: _Reader) -> list[bytes]:
        names = []
        for _ in range(reader.number()):
            name, has_version = reader.flagged()
            names.append(bytes(self._strings[name]))
            if has_version:
                reader.section()
        return names


def _skip_use_orders(reader: _Reader, values: int) -> None:
    for _ in range(reader.number() if values > 1 else 1):
        if values > 1:
            reader.number()
        for _ in range(reader.flagged()[0]):
            reader.number()
