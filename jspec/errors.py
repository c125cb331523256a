"""The one error type that users see, and the checks that raise it."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any


class JspecError(Exception):
    """Something that the caller can fix. The message says what to change."""


class PromptTooLong(JspecError):
    """The prompt does not fit the context."""


def first_line(error: BaseException) -> str:
    """Return another library's error as one line."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` in front of any error that is raised inside."""
    try:
        yield
    except JspecError as error:
        raise type(error)(f"{where}: {error}") from None


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Say how to install what an import inside does not find."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise JspecError(
            f'{feature} needs {error.name}; in the clone of jspec, run: pip install ".[{extra}]"'
        ) from None


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return `value` as an `int` in `[low, high]`, or raise."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise JspecError(f"{name} must be an integer {span}, not {value!r}.")
    return int(value)


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a finite `float` in `[low, high]`, or in `(low, high]` with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    span = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        span += f" and at most {high:g}"
    raise JspecError(f"{name} must be a number {span}, not {value!r}.")


def check_object(name: str, value: object) -> Mapping[str, Any]:
    """Return `value` if it is a mapping, or an empty one for `None`, or raise."""
    if value is not None and not isinstance(value, Mapping):
        raise JspecError(f"{name} must be an object of keys and values, not {value!r}.")
    return value or {}


def check_flag(name: str, value: object) -> bool:
    """Return `value` if it is a `bool`, or raise. The string "false" would count as true."""
    if not isinstance(value, bool):
        raise JspecError(f"{name} must be true or false, not {value!r}.")
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, or raise."""
    if not isinstance(value, str) or value not in choices:
        raise JspecError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def check_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise JspecError(f"{name} {pattern!r} is not a pattern: {error}.") from None
