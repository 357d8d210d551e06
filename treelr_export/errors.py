"""The exceptions for anything that a user can cause."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_FLAG = re.compile(r"(?<![\w-])--(no-)?([a-z]+(?:-[a-z]+)*)")


class TreeLRError(Exception):
    """Bad input, or a model that cannot be exported exactly. The message says what, where and the next step.

    Parameters
    ----------
    message : str

    Examples
    --------
    >>> from treelr_export import Predictor, TreeLRError
    >>> try:
    ...     Predictor(b"not a model")
    ... except TreeLRError as error:
    ...     print(error)
    The model is not an ONNX file, ...
    """

    python_hint = ""  # which arguments stand for the command-line flags that the message names

    ends_with_call = False  # if so, that call spells the arguments

    @property
    def message(self) -> str:
        """The text that the command prints."""
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.message}\n{self.python_hint}" if self.python_hint else self.message


class ParityError(TreeLRError):
    """The graph and the Python model disagree. The message shows the worst row.

    Parameters
    ----------
    message : str

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from treelr_export import ParityError, to_onnx, verify
    >>> one, other = (DecisionTreeRegressor().fit([[0], [1]], y) for y in ([0, 1], [0, 2]))
    >>> try:
    ...     verify(one, to_onnx(other))
    ... except ParityError as error:
    ...     print(error)
    Parity failed...
    """


def damaged(what: str) -> TreeLRError:
    return TreeLRError(f"The model is damaged: {what}. Save it again from the program that trained it.")


def names_arguments(**aliases: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a public function, so that an error that advises a flag also names the function's argument.

    `--some-flag` stands for the argument `some_flag`, unless `aliases` gives another name, as in `data="X"`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except TreeLRError as error:
                if not error.ends_with_call:
                    error.python_hint = _python_hint(error.message, inspect.signature(function), aliases)
                raise

        return call

    return decorate


def _python_hint(message: str, signature: inspect.Signature, aliases: dict[str, str]) -> str:
    spellings = {}
    for flag in _FLAG.finditer(message):
        negated, name = flag[1], flag[2].replace("-", "_")
        name = aliases.get(name, name)
        if name in signature.parameters:
            is_switch = signature.parameters[name].annotation in (bool, bool | None)
            spellings[flag[0]] = f"{flag[0]} is {name}={not negated if is_switch else '...'}"
    return f"In Python, {', '.join(spellings.values())}." if spellings else ""
