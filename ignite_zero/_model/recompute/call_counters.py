"""Telling an integer attribute that only counts a block's calls from one that the model computes with.

The first kind counts second calls too, as under torch's checkpoint, so that it shows how often a block has run. The
second kind, such as the step of a warm-up, must count as in plain PyTorch, or later steps would compute something else.
"""

import dis
import types
from collections.abc import Iterable, Iterator

_DUPLICATES = ("COPY", "DUP_TOP")  # the instruction before the read in ``self.calls += 1``, by Python's version


class CallCounters:
    """Knows which attributes the methods of one model's classes read."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = {base for cls in set(classes) for base in cls.__mro__}
        self._only_counts: dict[str, bool] = {}

    def only_counts(self, name: str) -> bool:
        """Return whether no method reads an attribute of this name, other than to add to it in place."""
        if name not in self._only_counts:
            members = [member for cls in self._classes for member in vars(cls).values()]
            self._only_counts[name] = not any(_reads(code, name) for code in _code_in(members))
        return self._only_counts[name]


def _code_in(members: list[object]) -> Iterator[types.CodeType]:
    """Yield the code of methods and properties, of the functions that they wrap, and of the functions inside them."""
    waiting = list(members)
    seen = set()
    while waiting:
        member = waiting.pop()
        if id(member) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, types.CodeType):
            yield member
            waiting += member.co_consts
        elif isinstance(member, types.FunctionType):
            waiting += [member.__code__, *(member.__closure__ or ())]
        elif isinstance(member, types.CellType) and member != types.CellType():  # a cell may be empty
            waiting.append(member.cell_contents)
        elif isinstance(member, property):
            waiting.append(member.fget)
        elif isinstance(member, staticmethod | classmethod):
            waiting.append(member.__func__)


def _reads(code: types.CodeType, name: str) -> bool:
    if any(type(constant) is str and constant == name for constant in code.co_consts):  # as for ``getattr``
        return True
    if name not in code.co_names:
        return False
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    for previous, instruction in zip(instructions, instructions[1:]):
        if instruction.opname == "LOAD_ATTR" and instruction.argval == name and previous.opname not in _DUPLICATES:
            return True
    return False
