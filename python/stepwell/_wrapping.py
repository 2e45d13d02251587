"""Extends a function of PyTorch's that has no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def run_around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function of a class or module by `wrapper(function, *arguments, **keywords)`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def extended(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(function, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(extended) if is_static else extended)


def run_before(owner: type, name: str, step: Callable[..., None]) -> None:
    """Has `step` called before each call of a method, with as many of its arguments as it needs."""
    signature = inspect.signature(getattr(owner, name))
    needed = sum(p.default is p.empty for p in inspect.signature(step).parameters.values())

    def wrapper(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        step(*signature.bind(*arguments, **keywords).args[:needed])
        return method(*arguments, **keywords)

    run_around(owner, name, wrapper)
