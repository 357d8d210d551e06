"""Placeholders for the classes and functions that a model file names, but that may not run without --trust.

Stored pickles name `treelr_export.inert.placeholder`, so this module and that function cannot move.
"""

import copyreg
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn

from treelr_export.errors import TreeLRError


class _PlaceholderType(type):
    """Lets a placeholder class be pickled as a call to `placeholder`. Otherwise pickle would import its module."""


class Inert(metaclass=_PlaceholderType):
    """An object whose class was never imported. Its saved attributes are in `vars(obj)`; it has none of its methods.

    Each name in a pickle gets a separate subclass, with that `__module__` and `__qualname__`. A reference to a
    function or class is the subclass itself. State that is not a dict is the attribute `state`, arguments of
    `__new__` (a named tuple's fields) are `args`, and the contents of a list or dict subclass are `items`.
    """

    inert_name: ClassVar[str] = ""

    def __new__(cls, *args: object, **kwargs: object) -> "Inert":
        instance = super().__new__(cls)
        vars(instance).update(kwargs)
        if args:
            vars(instance)["args"] = args
        return instance

    def __init__(self, *args: object, **kwargs: object) -> None:
        refuse_call(type(self).inert_name)  # pickle rebuilds an object without __init__, so this is a call

    def __setstate__(self, state: Any) -> None:
        with_slots = isinstance(state, tuple) and len(state) == 2 and all(isinstance(s, dict | None) for s in state)
        for part in state if with_slots else [state]:
            if isinstance(part, dict):
                vars(self).update(part)
            elif part is not None:
                vars(self)["state"] = part

    def __setitem__(self, key: object, value: object) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, values: Iterable[object]) -> None:
        vars(self).setdefault("items", []).extend(values)

    def append(self, value: object) -> None:
        self.extend([value])

    def __repr__(self) -> str:
        return f"<{type(self).inert_name}, not loaded>"


def placeholder(module: str, name: str) -> type[Inert]:
    """The placeholder class for `module.name`."""
    members = {"__module__": module, "__qualname__": name, "inert_name": f"{module}.{name}"}
    return type(name.rpartition(".")[2], (Inert,), members)


def inert_name(obj: object) -> str | None:
    """The dotted name of a placeholder (an object, or a class or function), or None for anything real."""
    klass = obj if isinstance(obj, type) else type(obj)
    return klass.inert_name if issubclass(klass, Inert) else None


def refuse_call(name: str) -> NoReturn:
    raise TreeLRError(
        f"The model file would run {name[:200]!r}, which is not on the list of code known to be safe. "
        "If you trust whoever made the file, pass --trust."
    )


copyreg.pickle(_PlaceholderType, lambda klass: (placeholder, (klass.__module__, klass.__qualname__)))
