"""Tensor and module names: their parts, their patterns and their order."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from ckptwatch.util.errors import PatternError, suggestion

Result = TypeVar("Result")

Patterns = str | Iterable[str]
"""One name pattern or several. `matcher` describes their forms."""

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_IN_EVERY_WRAPPER = "_mod"
"""Looking for this first spares nearly all names the slower work."""


def unwrapped(name: str) -> str:
    """`name` without the parts that `torch.compile`, FSDP and activation checkpointing insert."""
    if _IN_EVERY_WRAPPER not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def plain_name(name: str) -> str:
    """What a tensor was called before its model was compiled, wrapped, pruned or parametrized."""
    if name.endswith(".original"):
        name = re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name)
    return unwrapped(name).removesuffix("_orig")


def kept_for_next_save(function: Callable[[Iterable[str]], Result]) -> Callable[[Iterable[str]], Result]:
    """Decorate a function of all of a model's names, which seldom change. Its result must not be changed."""
    cached = functools.lru_cache(maxsize=2)(function)
    return functools.wraps(function)(lambda names: cached(tuple(names)))


@kept_for_next_save
def plain_names(names: Iterable[str]) -> tuple[str, ...]:
    """The `plain_name` of each."""
    return tuple(map(plain_name, names))


@kept_for_next_save
def layer_count(names: Iterable[str]) -> int:
    """How many layers these tensors belong to."""
    return len(set(map(layer_of, names)))


def module_of(name: str) -> str:
    """The name of the module that holds a tensor: `encoder.0` for `encoder.0.weight`."""
    return name.rpartition(".")[0]


def layer_of(name: str) -> str:
    """The same as `module_of`, but a tensor outside any module is a layer of its own."""
    return module_of(name) or name


def leaf_of(name: str) -> str:
    """The last part of a name: `weight` for `encoder.0.weight`."""
    return name.rpartition(".")[2]


def as_patterns(patterns: Patterns | None) -> list[str]:
    """One pattern, several or none as a list. A malformed one raises `PatternError`."""
    if patterns is None:
        return []
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    checked = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise PatternError(f"A name pattern must be text, not {pattern!r}. Use '*' to match every name.")
        matcher(pattern)
        checked.append(pattern)
    return checked


def matcher(pattern: str) -> Callable[[str], bool]:
    """A function that tells whether a name matches `pattern`, with or without its wrappers.

    A pattern is an exact name, the name of a module above it, a glob, or `re:` and a regular expression.
    """
    fits = _regex_test(pattern) if pattern.startswith("re:") else _glob_test(pattern)

    def matches(name: str) -> bool:
        return fits(name) or (_IN_EVERY_WRAPPER in name and fits(unwrapped(name)))

    return matches


def _regex_test(pattern: str) -> Callable[[str], bool]:
    try:
        expression = re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise PatternError(f"{pattern!r} is not a valid regular expression: {error}.") from None
    return lambda name: bool(expression.search(name))


def _glob_test(pattern: str) -> Callable[[str], bool]:
    glob = re.compile(fnmatch.translate(pattern))
    module_prefix = pattern.removesuffix(".") + "."
    return lambda name: name == pattern or name.startswith(module_prefix) or bool(glob.match(name))


def select(patterns: Patterns | None, names: Iterable[str], what: str = "tensor") -> list[str]:
    """The names that match, in the order of the patterns. `None` selects all.

    A pattern that matches nothing raises `PatternError`, whose message calls the named things `what`.
    """
    names = list(names)
    if patterns is None:
        return names
    chosen: list[str] = []
    for pattern in as_patterns(patterns):
        found = list(filter(matcher(pattern), names))
        if not found:
            modules = [module_of(name) for name in names if module_of(name)]
            remedy = suggestion(pattern.strip("*"), dict.fromkeys(names + modules))
            raise PatternError(f"No {what} matches {pattern!r}. {remedy}")
        chosen += found
    return list(dict.fromkeys(chosen))


def natural_key(name: str) -> list[str | int]:
    """A key that sorts `layer.2` before `layer.10`."""
    parts = re.split(r"([0-9]{1,30})", name)  # Every second part is a number.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
