"""The x86-64 code through which a stopped thread queues a pending call, and where it fits.

A debugger's own way to call a function changes many registers and restores them afterwards. The
process crashes if the debugger dies in between, and gdb before 14 cannot restore them at all on a
CPU with AMX. This code saves and restores everything by itself, and returns to where the thread
was. So the debugger only changes the program counter, in one write, and is not needed after that.
"""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ENTRY = 2
"""Where the thread is sent. If it was in a system call, the kernel moves it back by two bytes, to
repeat that call. So there is a second entry there, which returns two bytes earlier."""

SLOTS = (
    *("$pc", "$pc - 2", "&Py_IsInitialized", "&Py_AddPendingCall"),
    *("&PyDict_New", "&PyRun_StringFlags", "&Py_DecRef"),
)
"""The addresses that follow the code, as gdb's expressions. The Python source follows them."""
SLOTS_AT = 0x100

_CODE = bytes.fromhex(
    "eb18"  # jmp repeat
    # entry:
    "488d642480"  # lea rsp, [rsp - 128]      below the red zone
    "e826000000"  # call queue
    "488da42480000000"  # lea rsp, [rsp + 128]
    "ff25e6000000"  # jmp [$pc]
    # repeat:
    "488d642480 e80e000000 488da42480000000"  # the same three
    "ff25d6000000"  # jmp [$pc - 2]
    # queue:
    "9c 50 51 52 56 57 4150 4151 4152 4153 53"  # push flags, rax, rcx, rdx, rsi, rdi, r8-r11, rbx
    "4889e3"  # mov rbx, rsp
    "4881ec00100000 4883e4c0"  # sub rsp, 4096; and rsp, -64
    "fc 488dbc2400020000 b940000000 31c0 f3aa"  # clear the 64 bytes of xsave's header
    "b0ff 31d2 480fae2424"  # xsave [rsp]      x87 to AVX-512
    "ff15a0000000"  # call [Py_IsInitialized]      false once the interpreter shuts down
    "85c0 740d"  # test eax, eax; jz restore
    "488d3d25000000"  # lea rdi, [run]
    "ff1597000000"  # call [Py_AddPendingCall]      which needs no GIL
    # restore:
    "b8ff000000 31d2 480fae2c24"  # xrstor [rsp]
    "4889dc"  # mov rsp, rbx
    "5b 415b 415a 4159 4158 5f 5e 5a 59 58 9d"  # pop what was pushed
    "c3"  # ret
    # run: the pending call. Unlike PyRun_SimpleString, it passes a KeyboardInterrupt on.
    "f30f1efa 53 55 55"  # endbr64; push rbx; push rbp, twice for alignment
    "ff1573000000"  # call [PyDict_New]
    "4889c3 4885c0 7433"  # mov rbx, rax; test rax, rax; jz done
    "488d3d7c000000 be01010000"  # lea rdi, [source]; mov esi, Py_file_input
    "4889c2 4889c1 4531c0"  # mov rdx, rax; mov rcx, rax; xor r8d, r8d
    "ff1558000000"  # call [PyRun_StringFlags]
    "4889c5 4889c7 ff1554000000"  # mov rbp, rax; mov rdi, rax; call [Py_DecRef]
    "4889df ff154b000000"  # mov rdi, rbx; call [Py_DecRef]
    "4889e8"  # mov rax, rbp
    # done:
    "4883f801 19c0"  # cmp rax, 1; sbb eax, eax      -1 for NULL, and otherwise 0
    "5d 5d 5b c3"  # pop rbp, twice; pop rbx; ret
).ljust(SLOTS_AT, b"\xcc")

_NEVER_UNLOADED = re.compile(r"/(python[\d.dt]*|(libpython|lib[cm][.-]|ld-)[^/]*|.*\.cpython-.*)$")
_PAGE_BYTES = 4096
_PT_LOAD, _PF_X, _EM_X86_64 = 1, 1, 62


class Detour(NamedTuple):
    code: bytes
    source: bytes

    @classmethod
    def to_run(cls, script: str) -> "Detour":
        source = (
            f"try:\n with open({script!a},'rb') as f:s=f.read()\nexcept OSError:s=''\nexec(s)\0"
        )
        return cls(_CODE, source.encode())

    @property
    def source_at(self) -> int:
        return SLOTS_AT + 8 * len(SLOTS)

    @property
    def size(self) -> int:
        return self.source_at + len(self.source)


def find_room(pid: int, size: int) -> int | None:
    """An address in the padding between the end of a library's code and the end of that page."""
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
            span, rights, offset, *_, path = line.split(maxsplit=5)
            if _NEVER_UNLOADED.search(path) and not int(offset, 16) and rights[0] == "r":
                base = int(span.partition("-")[0], 16)
                for start, end in _padding(os.pread(memory.fileno(), _PAGE_BYTES, base), base):
                    if end - start >= size and _is_code(pid, start):
                        return start
    return None


def _padding(first_page: bytes, base: int) -> Iterator[tuple[int, int]]:
    if not first_page.startswith(b"\x7fELF\x02"):
        return
    machine, table, entry_bytes, count = struct.unpack_from("<18xH12xQ14xHH", first_page)
    if machine != _EM_X86_64 or table + entry_bytes * count > len(first_page):
        return
    headers = (
        struct.unpack_from("<II8xQ16xQ", first_page, table + n * entry_bytes) for n in range(count)
    )
    segments = [(flags, at, size) for kind, flags, at, size in headers if kind == _PT_LOAD]
    shift = base - segments[0][1] // _PAGE_BYTES * _PAGE_BYTES
    for flags, at, size in segments:
        if flags & _PF_X:
            later = [other for _, other, _ in segments if other > at]
            end = min([_round_up(at + size, _PAGE_BYTES), *later])
            yield shift + _round_up(at + size, 16), shift + end


def _is_code(pid: int, address: int) -> bool:
    """A file may also be mapped as data, as by a library that reads its symbols."""
    spans = re.findall(rb"(?m)^(\w+)-(\w+) r-xp", Path(f"/proc/{pid}/maps").read_bytes())
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
