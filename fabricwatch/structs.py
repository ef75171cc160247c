"""Makes the fields of a msgspec struct as quick to set as a plain class's."""

from typing import TypeVar

from msgspec import Struct

S = TypeVar("S", bound=type[Struct])


def often_set(cls: S) -> S:
    """Marks a struct whose fields are set for each record or step. It must never be part of a reference cycle.

    msgspec hooks every assignment, only to tell the cycle collector of new containers. Python optimises no
    assignment that has a hook, and without it one takes a quarter of the time.
    """
    if cls.__struct_config__.frozen:
        raise TypeError(f"{cls.__name__} is frozen, and the same hook keeps it so")
    for name in "__setattr__", "__delattr__":
        setattr(cls, name, getattr(object, name))
    return cls
