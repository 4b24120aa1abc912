"""Evaluate a pickle as data.

This machine imports nothing and calls nothing that the file names. A global stays a name, and a call
becomes an inert `Instance` unless the caller has a builder for it. `pickle.Unpickler` is not used because
a few bytes make it allocate gigabytes (a memo index) or hash for ever (nested tuples as keys).
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from ckptwatch.checkpoint import limits
from ckptwatch.errors import LimitError

Builders = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    @property
    def qualified(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Instance:
    """What an object would have been built from."""

    cls: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.cls.qualified}>"


_UNKNOWN = Global("", "object")
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES
    BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8 FLOAT BINFLOAT NONE""".split()  # noqa: SIM905
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def load(stream: IO[bytes], size: int, builders: Builders, persistent: Callable[[Any], Any]) -> Any:
    """The next pickle in `stream`, which has `size` bytes left. Raises EOFError if it is cut short."""
    machine = _Machine(builders, persistent)
    memo: dict[int, Any] = {}
    stack = machine.stack
    for count, (opcode, argument, _) in enumerate(pickletools.genops(_Bounded(stream, size))):  # type: ignore[arg-type]
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])  # type: ignore[index]
        elif name == "MARK":
            machine.marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        else:
            machine.run(name, argument)
        if count > limits.PICKLE_OPCODES:
            raise LimitError(f"The pickle is past the limit of {limits.PICKLE_OPCODES:,} instructions.")
    return stack.pop()


def as_key(key: Any) -> Any:
    """`key`, or a stand-in if hashing it could take long."""
    parts = key if isinstance(key, tuple) and len(key) <= 32 else (key,)
    for part in parts:
        if isinstance(part, tuple | list | dict | bytearray) or (
            type(part) is int and part.bit_length() > 64
        ):
            return Instance(_UNKNOWN)
    return key


class _Bounded:
    """Refuses a read past the end before anything is allocated for it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left, self._cut = (
            stream,
            min(size, limits.PICKLE_BYTES),
            size > limits.PICKLE_BYTES,
        )

    def read(self, count: int) -> bytes:
        self._left -= count
        if self._left >= 0:
            return self._stream.read(count)
        if self._cut:
            raise LimitError(f"The pickle is past the limit of {limits.PICKLE_BYTES:,} bytes.")
        raise EOFError("the pickle ends early")

    def readline(self) -> bytes:
        line = self._stream.readline(max(self._left, 0))
        self._left -= len(line)
        if not line.endswith(b"\n"):
            raise EOFError("the pickle ends early")
        return line


class _Machine:
    def __init__(self, builders: Builders, persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self._builders, self._persistent = builders, persistent

    def run(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "TUPLE":
                stack.append(tuple(self._marked()))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._pop(2)))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]))))
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":  # Sets become lists, so that nothing is hashed.
                stack.append([])
            case "SETITEM" | "SETITEMS" | "DICT":
                flat = self._pop(2) if name == "SETITEM" else self._marked()
                if name == "DICT":
                    stack.append({})
                target = stack[-1].entries if isinstance(stack[-1], Instance) else stack[-1]
                dict.update(target, zip(map(as_key, flat[::2]), flat[1::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._marked()
                list.extend(stack[-1].items if isinstance(stack[-1], Instance) else stack[-1], items)
            case "LIST" | "FROZENSET":
                stack.append(self._marked())
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Instance):
                    stack[-1].state = state
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(*self._pop(2)))
            case "NEWOBJ_EX":
                stack.append(self._call(*self._pop(3)[:2]))
            case "INST":
                stack.append(self._call(_global(*argument.split(" ", 1)), tuple(self._marked())))
            case "OBJ":
                cls, *args = self._marked()
                stack.append(self._call(cls, tuple(args)))
            case "POP" if self.marks and self.marks[-1] == len(stack):
                self.marks.pop()
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(_UNKNOWN)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle uses {name}, which torch never writes")

    def _pop(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("the pickle's stack is empty")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def _marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _call(self, function: Any, args: Any) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call in the pickle has no argument tuple")
        if not isinstance(function, Global):
            return Instance(_UNKNOWN, args)
        builder = self._builders.get(function.qualified)
        return builder(*args) if builder else Instance(function, args)


def _global(module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("a global in the pickle has no name")
    return Global({"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module), name)
