"""Ends open questions with the Python call that was made, so that copying it loses no argument."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from treelr_export.readers.facts import Call, OpenQuestions

P = ParamSpec("P")
R = TypeVar("R")


def repeats_call(function: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(function).parameters
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OpenQuestions as error:
            passed = dict(zip(parameters, args, strict=False)) | kwargs
            given = tuple(
                _option(name, value) for name, value in passed.items() if name not in required and value is not None
            )
            made = Call(f"{function.__name__}({', '.join(required)}", given)
            raise OpenQuestions(error.questions, error.can_prove, made) from None

    return call


def _option(name: str, value: Any) -> tuple[str, object]:
    """Rows and scores are left out, since the call names them by a variable."""
    if name in ("X", "expect"):
        return "data" if name == "X" else name, None
    if name == "ignore" and not isinstance(value, str):
        return name, ",".join(map(str, value))
    return name, value.item() if isinstance(value, np.generic) else value
