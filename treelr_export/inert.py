"""Stand-ins for the classes and functions that a pickle names but that we will not run."""

import copyreg
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn

from treelr_export.errors import TreeLRError


class _StandIn(type):
    """Lets a stand-in be pickled as a stand-in. Otherwise pickle would import the module that it names."""


class Inert(metaclass=_StandIn):
    """An object whose class was never imported. Its saved attributes are in `vars(obj)`; it has none of its methods.

    Each name in a pickle gets a subclass of its own, with that `__module__` and `__qualname__`. A reference to a
    function or class is the subclass itself. State that is not a dict is the attribute `state`, arguments of
    `__new__` (a named tuple's fields) are `args`, and the contents of a list or dict subclass are `items`.
    """

    inert_name: ClassVar[str] = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        made = super().__new__(cls)
        vars(made).update(kwargs, **({"args": args} if args else {}))
        return made

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse_call(type(self).inert_name)  # pickle rebuilds an object without __init__, so this is a call

    def __setstate__(self, state: Any) -> None:
        with_slots = isinstance(state, tuple) and len(state) == 2 and all(isinstance(s, dict | None) for s in state)
        for part in state if with_slots else [state]:
            vars(self).update(part or {} if isinstance(part, dict | None) else {"state": part})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        vars(self).setdefault("items", []).extend(values)

    def append(self, value: Any) -> None:
        self.extend([value])

    def __repr__(self) -> str:
        return f"<{type(self).inert_name}, not loaded>"


def placeholder(module: str, name: str) -> type[Inert]:
    """The stand-in for `module.name`."""
    members = {"__module__": module, "__qualname__": name, "inert_name": f"{module}.{name}"}
    return type(name.rpartition(".")[2], (Inert,), members)


def inert_name(thing: object) -> str | None:
    """The dotted name of a stand-in (an object, or a class or function), or None for anything real."""
    kind = thing if isinstance(thing, type) else type(thing)
    return kind.inert_name if issubclass(kind, Inert) else None


def refuse_call(name: str) -> NoReturn:
    raise TreeLRError(
        f"The model file would run {name[:200]!r}, which is not on the list of code known to be safe. "
        "If you trust whoever made the file, pass --trust."
    )


copyreg.pickle(_StandIn, lambda kind: (placeholder, (kind.__module__, kind.__qualname__)))
