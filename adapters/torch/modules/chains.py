"""Tells when a tensor cannot have changed between two hooks, so that it need not be read again.

A tensor's version counter cannot tell: writes through `.data`, NumPy or a custom kernel leave it as
it is, and an inference tensor has none. So a reading is reused only where no code of the program
can have run since. That is inside a *chain*: a module whose `forward` does nothing but pass values
from child to child, as that of `nn.Sequential` does.
"""

import dis
import operator
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType

from torch import Tensor, nn

from debug_agent.adapters.torch import compat

_ONLY_MOVES_VALUES = (
    *("RESUME", "NOP", "PUSH_NULL", "POP_TOP", "LOAD_FAST", "STORE_FAST", "LOAD_CONST"),
    *("LOAD_ATTR", "LOAD_METHOD", "PRECALL", "CALL", "RETURN_VALUE"),
)


def is_chain(module: nn.Module) -> bool:
    children = compat.children_of(module)
    if not all(map(_is_called_plainly, (module, *children.values()))):
        return False
    if (forward := type(module).forward) is nn.Sequential.forward:
        return bool(children) and type(module).__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]
    code = getattr(forward, "__code__", None)
    if code is None or not _only_calls_attributes(code):
        return False
    return all(name in children and not hasattr(Tensor, name) for name in code.co_names)


def intact_check(chain: nn.Module) -> Callable[[], bool]:
    """Tells later whether the chain still has the same `forward` and children.

    `Sequential.insert` and writes to `_modules` change them without telling any hook.
    """
    known, forward = weakref.ref(chain), type(chain).forward
    children = [weakref.ref(child) for child in compat.children_of(chain).values()]

    def is_intact() -> bool:
        if (module := known()) is None or type(module).forward is not forward:
            return False
        now = compat.children_of(module).values()
        return len(now) == len(children) and all(
            map(operator.is_, now, map(operator.call, children))
        )

    return is_intact


def _is_called_plainly(module: nn.Module | None) -> bool:
    if module is None or type(module).__call__ is not nn.Module.__call__:
        return False
    return compat.unwrap(module) is module


@cache
def _only_calls_attributes(code: CodeType) -> bool:
    """No branch, operator, global or second argument, through which other code could be reached."""
    instructions = [instruction.opname for instruction in dis.get_instructions(code)]
    attributes = sum(name in ("LOAD_ATTR", "LOAD_METHOD") for name in instructions)
    return (
        code.co_argcount + code.co_kwonlyargcount == 2
        and all(name.startswith(_ONLY_MOVES_VALUES) for name in instructions)
        and 0 < instructions.count("CALL") == attributes
    )
