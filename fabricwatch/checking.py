"""Checks settings with pydantic, which is imported only when there are some.

Its import takes a third of a command's start-up. So the settings are plain structs, and the models that check
them are derived here from their annotations.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Union, get_args, get_origin

from msgspec import Struct, convert, structs

from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from pydantic import BaseModel

Settings = TypeVar("Settings", bound=Struct)
Test = Callable[[Any], object]  # returns the value, or raises ValueError


class Check:
    """What a setting must satisfy: limits as pydantic's ``Field`` takes them, and tests before and after those."""

    def __init__(self, before: Test | None = None, after: Test | None = None, **limits: Any) -> None:
        self._before, self._after, self._limits = before, after, limits

    def for_pydantic(self) -> Iterator[object]:
        from pydantic import AfterValidator, BeforeValidator, Field

        if self._before:
            yield BeforeValidator(self._before)
        yield Field(**self._limits)
        if self._after:
            yield AfterValidator(self._after)


class Mistake(ValueError):
    """The first wrong setting."""

    def __init__(self, where: list[str], problem: str) -> None:
        super().__init__(problem)
        self.where = where


def _translated(hint: Any) -> Any:
    """Returns an annotation with models in place of structs, and pydantic's words for each check."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return Annotated[
            _translated(parts[0]), *(each for check in parts[1:] for each in check.for_pydantic())
        ]
    if origin in (Union, UnionType):
        return reduce(or_, map(_translated, parts))
    if origin is tuple:
        return origin[_translated(parts[0]), ...]
    return _model(hint) if isinstance(hint, type) and issubclass(hint, Struct) else hint


@cache
def _model(settings: type[Struct]) -> "type[BaseModel]":
    """Returns the model that checks a table of settings."""
    from pydantic import ConfigDict, Field, create_model

    fields: dict[str, Any] = {
        each.name: (
            _translated(each.type),
            Field(
                ... if each.required else each.default,
                alias=each.encode_name if each.encode_name != each.name else None,
            ),
        )
        for each in structs.fields(settings)
    }
    return create_model(settings.__name__, __config__=ConfigDict(extra="forbid"), **fields)


def checked(settings: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Returns the settings that these values stand for. Raises Mistake."""
    from pydantic import ValidationError

    try:
        return convert(_model(settings).model_validate(values), settings, from_attributes=True)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "unknown setting" if first["type"] == "extra_forbidden" else first["msg"]
        problem = problem.removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
        raise Mistake([part for part in first["loc"] if isinstance(part, str)], problem) from None


def from_environment(settings: type[Struct], prefix: str) -> dict[str, Any]:
    """Returns the values of the variables that start with the prefix, with ``__`` between levels."""
    if not any(name.upper().startswith(prefix) for name in os.environ):
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    variables = type("Variables", (_model(settings), BaseSettings), {"__module__": __name__})
    try:
        return EnvSettingsSource(variables, env_prefix=prefix, env_nested_delimiter="__")()
    except SettingsError as error:
        raise FabricwatchError(f"{prefix}* variables: {error}; write lists as JSON") from None
