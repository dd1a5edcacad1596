"""The metaclass under which pickles name a class by its public name."""

import copyreg
import enum
import pkgutil
from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


class Public(type):
    """Pickles as `jaccum.<name>`, so that the file which defines the class can move.

    Setting `__module__` would do that too, but would hide the source from `inspect`.
    """

    def __repr__(cls) -> str:
        # JAX's errors show the class of an argument that is not an array.
        advice = getattr(cls, "_advice", None)
        return super().__repr__() + (f" ({advice})" if advice else "")


class PublicEnum(enum.EnumType):
    """`Public`, for an enum."""


def _reduce(cls: _Class) -> str | tuple[Callable[[str], _Class], tuple[str]]:
    if not cls.__module__.startswith("jaccum."):  # It can be found where it says.
        return cls.__qualname__
    return pkgutil.resolve_name, (f"jaccum:{cls.__name__}",)


copyreg.pickle(Public, _reduce)
copyreg.pickle(PublicEnum, _reduce)
