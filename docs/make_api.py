"""Print docs/api.md, the API reference, from the package's signatures and docstrings. `make docs` runs this.

griffe reads the source and parses the docstrings, which are in Google style. The page covers each name in
`__all__`, and the classes of the results that those names lead to.
"""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path

import griffe

import ckptwatch

_INTRODUCTION = """\
# API reference

The names that `ckptwatch.__all__` lists are public, and so are the attributes of the results that they
return. A result's attributes mirror its JSON keys. It also has `to_dict()` and `to_json()`, and a notebook
shows it as a table.

`make docs` writes this page from the docstrings, so change those rather than the page."""

_LINE_LENGTH = 100
"""A longer signature gets one line for each argument."""
_PARSER_OPTIONS = {"warnings": False, "returns_multiple_items": False}
_RECORD = "ckptwatch.schema.records.Record"
"""The base of all results. The introduction covers its methods."""
_WRONG_TRAINER_HOOKS = {"on_init_end", "on_train_begin", "setup", "on_exception", "state_key"}
"""With these, each callback tells the other one's Trainer that it is the wrong one."""


class Api:
    """The package's public interface, as griffe's objects."""

    def __init__(self) -> None:
        self._package = griffe.load(
            "ckptwatch",
            search_paths=[Path(ckptwatch.__file__).parent.parent],
            docstring_parser="google",
            docstring_options=_PARSER_OPTIONS,
        )
        self.exported: dict[str, griffe.Object] = {}
        """By the name that the page uses. Outside the top-level package, it includes the module."""
        for module_name in _public_modules():
            module = importlib.import_module(module_name)
            for name in module.__all__:
                value = getattr(module, name)
                title = name if module is ckptwatch else f"{module_name}.{name}"
                self.exported[title] = self._find(f"{value.__module__}.{value.__name__}")

    def members(self, cls: griffe.Class) -> list[griffe.Object]:
        """Return a class's public attributes, properties and methods.

        Those that it inherits are included, unless the page describes the base itself. Hooks that override
        another library's are left out, because only that library calls them.
        """
        described_elsewhere = {_RECORD, *(item.path for item in self.exported.values())}
        bases = [base for base in cls.mro() if base.path not in described_elsewhere]
        members = {}
        for owner in [*reversed(bases), cls]:
            members.update(owner.members)
        foreign_names = _names_from_other_libraries(cls) | _WRONG_TRAINER_HOOKS
        return [
            member
            for name, member in members.items()
            if not name.startswith("_") and not member.is_alias and name not in foreign_names
        ]

    def results(self) -> list[griffe.Class]:
        """Return the classes that are not exported, but can be reached from what is, in the order met."""
        reached = list(self.exported.values())
        for item in reached:  # The list grows as this runs.
            for annotation in self._annotations_of_results(item):
                for cls in self._classes_in(annotation):
                    if cls not in reached:
                        reached.append(cls)
        return reached[len(self.exported) :]

    def _annotations_of_results(self, item: griffe.Object) -> list[griffe.Expr | str | None]:
        if item.is_function:
            return [item.returns]
        shown = [member for member in self.members(item) if member.docstring]
        if item not in self.exported.values():
            shown = [member for member in shown if member.is_attribute]
        # A table names the class of its records in its base, as in `Table[Parameter]`.
        generic_bases = [base for base in item.bases if isinstance(base, griffe.ExprSubscript)]
        return [*(base.slice for base in generic_bases), *(member.annotation for member in shown)]

    def _classes_in(self, annotation: griffe.Expr | str | None) -> list[griffe.Class]:
        """Return the package's own classes that a type annotation mentions."""
        if not isinstance(annotation, griffe.Expr):
            return []
        classes = []
        for part in annotation.iterate(flat=True):
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("ckptwatch."):
                found = self._find(part.canonical_path)
                if found.is_class and not found.name.startswith("_"):
                    classes.append(found)
        return classes

    def _find(self, path: str) -> griffe.Object:
        found = self._package[path.removeprefix("ckptwatch.")]
        return found.final_target if found.is_alias else found


def _public_modules() -> list[str]:
    """Return the package, and any single module directly in it. Its subpackages are internal."""
    names = ["ckptwatch"]
    for module in pkgutil.iter_modules(ckptwatch.__path__, prefix="ckptwatch."):
        if not module.ispkg and not module.name.startswith("ckptwatch._"):
            names.append(module.name)
    return names


def _at_run_time(cls: griffe.Class) -> type:
    return getattr(importlib.import_module(cls.module.path), cls.name)


def _names_from_other_libraries(cls: griffe.Class) -> set[str]:
    names = set()
    for base in _at_run_time(cls).__mro__:
        if not base.__module__.startswith("ckptwatch."):
            names.update(vars(base))
    return names


def is_error(item: griffe.Object) -> bool:
    return item.is_class and issubclass(_at_run_time(item), Exception)


def arguments(item: griffe.Function | griffe.Class) -> list[griffe.Parameter]:
    """Return the arguments that a caller passes to a function, a method or a constructor."""
    return [parameter for parameter in item.parameters if parameter.name not in ("self", "cls")]


def render(api: Api) -> str:
    """Return the whole page."""
    functions = {}
    classes = {}
    errors = {}
    for name, item in api.exported.items():
        if item.is_function:
            functions[name] = item
        elif is_error(item):
            errors[name] = item
        else:
            classes[name] = item
    results = api.results()

    blocks = [_INTRODUCTION]
    contents = [
        "- Functions: " + _links(functions, ""),
        "- Classes: " + _links(classes, "class-"),
        "- [Results](#results) and [errors](#errors)",
    ]
    blocks.append("\n".join(contents))
    blocks.append("## Functions")
    for name, function in functions.items():
        blocks += [f"### `{name}`", _signature(name, function), *_description(function)]
    blocks.append("## Classes")
    for name, cls in classes.items():
        blocks += _class(api, name, cls)
    blocks += [
        "## Results",
        "The functions and classes above lead to these. There is no need to import them.",
    ]
    for cls in results:
        blocks += [
            f"### class `{cls.name}`",
            *_description(cls, with_arguments=False),
            *_attributes(api, cls),
        ]
    blocks.append("## Errors")
    for name, cls in sorted(errors.items(), key=lambda entry: _ancestry(entry[1])):
        bases = " and ".join(f"`{base.__name__}`" for base in _at_run_time(cls).__bases__)
        blocks += [f"### `{name}`", f"Derives from {bases}.", *_description(cls), *_attributes(api, cls)]
    return "\n\n".join(blocks) + "\n"


def _ancestry(cls: griffe.Class) -> list[str]:
    """A sort key that puts each class directly below its base."""
    return [ancestor.name for ancestor in [*reversed(cls.mro()), cls]]


def _links(names: Iterable[str], anchor_prefix: str) -> str:
    return ", ".join(f"[`{name}`](#{anchor_prefix}{name.lower().replace('.', '')})" for name in names)


def _class(api: Api, name: str, cls: griffe.Class) -> list[str]:
    blocks = [f"### class `{name}`"]
    is_result = any(base.path == _RECORD for base in cls.mro())
    if not is_result:  # Users read results, and never construct them.
        blocks.append(_signature(name, cls))
    blocks += [*_description(cls), *_attributes(api, cls)]
    for method in api.members(cls):
        if method.is_function and method.docstring:
            blocks += [f"#### `{cls.name}.{method.name}`", _signature(method.name, method)]
            blocks += _description(method)
    return blocks


def _attributes(api: Api, cls: griffe.Class) -> list[str]:
    """List the fields and properties that have a docstring."""
    items = []
    for member in api.members(cls):
        if member.is_attribute and member.docstring:
            type_name = f" (`{member.annotation}`)" if member.annotation else ""
            items.append(_list_item(f"`{member.name}`{type_name}", member.docstring.value))
    return _titled_list("Attributes", items)


def _signature(name: str, item: griffe.Function | griffe.Class) -> str:
    parts = []
    is_keyword_only = False
    for parameter in arguments(item):
        if parameter.kind is griffe.ParameterKind.keyword_only and not is_keyword_only:
            parts.append("*")
        if parameter.kind in (griffe.ParameterKind.keyword_only, griffe.ParameterKind.var_positional):
            is_keyword_only = True
        parts.append(_parameter(parameter))
    ending = f" -> {item.returns}" if item.is_function and item.returns else ""
    signature = f"{name}({', '.join(parts)}){ending}"
    if len(signature) > _LINE_LENGTH:
        lines = [f"    {part},\n" for part in parts]
        signature = f"{name}(\n{''.join(lines)}){ending}"
    return f"```py\n{signature}\n```"  # Not `python`, because the tests run those blocks.


def _parameter(parameter: griffe.Parameter) -> str:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    text = stars.get(parameter.kind, "") + parameter.name
    if parameter.annotation:
        text += f": {parameter.annotation}"
    if parameter.default is not None and parameter.kind not in stars:
        text += f" = {parameter.default}"
    return text


def sections(item: griffe.Object) -> list[griffe.DocstringSection]:
    """Return the parts of a docstring. For a class, those of its constructor's docstring follow."""
    documented = [item]
    if item.is_class and "__init__" in item.members:
        documented.append(item.members["__init__"])
    found = []
    for each in documented:
        if each.docstring:
            found += each.docstring.parsed
    return found


def _description(item: griffe.Object, with_arguments: bool = True) -> list[str]:
    blocks = []
    for section in sections(item):
        kind = section.kind.value
        if kind == "text":
            blocks.append(section.value)
        elif kind in ("parameters", "attributes"):
            if with_arguments or kind == "attributes":
                items = [_list_item(f"`{entry.name}`", entry.description) for entry in section.value]
                blocks += _titled_list("Arguments" if kind == "parameters" else "Attributes", items)
        elif kind == "raises":
            items = [_list_item(f"`{entry.annotation}`", entry.description) for entry in section.value]
            blocks += _titled_list("Raises", items)
        elif kind in ("returns", "yields"):
            (entry,) = section.value
            text = f"{entry.name}: {entry.description}" if entry.name else entry.description
            blocks.append(f"**{kind.capitalize()}:** {_on_one_line(text)}")
        elif kind == "admonition":
            blocks += [f"**{section.title}**", section.value.contents]
        elif kind == "examples":
            blocks += ["**Examples**", *(_example(*part) for part in section.value)]
        else:
            raise ValueError(f"{item.path} has a section of the kind {kind!r}. Teach this script to show it.")
    return blocks


def _example(kind: griffe.DocstringSectionKind, text: str) -> str:
    return text if kind is griffe.DocstringSectionKind.text else f"```pycon\n{text}\n```"


def _titled_list(title: str, items: list[str]) -> list[str]:
    return [f"**{title}**", "\n".join(items)] if items else []


def _list_item(label: str, description: str) -> str:
    return f"- {label}: {_on_one_line(description)}"


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # A library may print when it is imported.
        page = render(Api())
    sys.stdout.buffer.write(page.encode())
