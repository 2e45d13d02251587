"""Overrides methods of an object that a framework has already built.

The frameworks are extended by subclassing, but `attach` gets an instance, perhaps of the user's own
subclass. So it gives that one object a class derived from its present one.
"""

import functools
from typing import Any

# The base of a mixin. It tells the type checker that `super()` has the framework's methods.
Mixin: Any = object


@functools.cache
def _derived(mixin: type, base: type) -> type:
    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        """Pickle finds a class by its name, which here is that of `base`."""
        return _blank, (mixin, base), *base.__reduce_ex__(self, max(protocol, 2))[2:]  # type: ignore[call-arg, arg-type]

    # The name stays, as Lightning keys a plugin's saved state by it.
    members = {"__qualname__": base.__qualname__, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (mixin, base), members)


def _blank(mixin: type, base: type) -> object:
    return object.__new__(_derived(mixin, base))


def mix_in(instance: Any, mixin: type) -> None:
    """Puts the methods of `mixin` before those of the instance's class, unless they are there."""
    if not isinstance(instance, mixin):
        instance.__class__ = _derived(mixin, instance.__class__)
