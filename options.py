"""How an option is declared, parsed and validated. The options themselves are in `config.py`."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, InitVar, dataclass, field, fields
from itertools import takewhile
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin

BOOLEAN_BY_TEXT = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class InputError(Exception):
    """An error in the user's input. The message names the file or option, and the cause."""


def define_option(
    default: Any, help: str, minimum: float = -math.inf, maximum: float = math.inf, choices: Iterable[str] = ()
) -> Any:
    """Return the dataclass field of one option.

    Args:
        default: the value if the caller passes none.
        help: the description in `--help` and docs/options.md.
        minimum: the inclusive lower bound of a number, or of every element of a tuple.
        maximum: the inclusive upper bound.
        choices: the valid values of a string. An empty iterable allows any value.
    """
    return field(default=default, metadata={"help": help, "range": (minimum, maximum), "choices": tuple(choices)})


def suggest_closest_match(name: str, known_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the end of an error message, or "" if none of `known_names` resembles `name`."""
    matches = difflib.get_close_matches(name, list(known_names), n=1, cutoff=0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


def format_option(name: str, value: Any) -> str:
    """Return the option in command-line syntax, such as `--anchor_scales=8,16,32`."""
    if value is None or value == ():
        return f"--{name}"
    items = value if isinstance(value, tuple) else (value,)
    texts = [f"{item:g}" if isinstance(item, float) else str(item).lower() for item in items]
    return f"--{name}={','.join(texts)}"


def _parse_scalar(scalar_type: type, value: Any, option_field: Field[Any]) -> Any:
    """Convert `value`, a Python value or command-line text. Raise a `ValueError` that states what was expected."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if scalar_type is bool:
        if text.lower() not in BOOLEAN_BY_TEXT:
            raise ValueError("true or false")
        return BOOLEAN_BY_TEXT[text.lower()]

    if scalar_type is str:
        choices = option_field.metadata["choices"]
        if choices and text not in choices:
            raise ValueError(f"one of {', '.join(choices)}{suggest_closest_match(text, choices)}")
        if not text.strip() or value is None or isinstance(value, bool | list | dict):
            raise ValueError("a value")
        return text

    minimum, maximum = option_field.metadata["range"]
    try:
        number = scalar_type(text)
        if math.isfinite(number) and minimum <= number <= maximum:
            return number
    except (ValueError, OverflowError):
        pass
    noun = "an integer" if scalar_type is int else "a number"
    bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
    raise ValueError(f"{noun} {bounds}")


def _parse_value(option_field: Field[Any], value: Any) -> Any:
    """Convert `value` to the type of `option_field`: a scalar or a tuple, either of which may be optional."""
    value_type: Any = option_field.type
    if isinstance(value_type, UnionType):
        if value is None:
            return None
        (value_type,) = (member for member in get_args(value_type) if member is not NoneType)
    if get_origin(value_type) is not tuple:
        return _parse_scalar(value_type, value, option_field)

    if isinstance(value, str) and not os.path.exists(value):  # An existing path may contain commas.
        value = [part.strip() for part in value.split(",")]
    items = value if isinstance(value, list | tuple) else [value]
    item_types = get_args(value_type)
    if ... not in item_types and len(items) != len(item_types):
        raise ValueError(f"{len(item_types)} values")
    if not items and option_field.default:
        raise ValueError("at least one value")
    return tuple(_parse_scalar(item_types[0], item, option_field) for item in items)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Validates its fields, and records which the caller passed, so that a recipe or checkpoint can set the others."""

    # `dataclasses.replace` passes its changes first, then every other field in order of declaration. This pseudo-field
    # is declared first, so it separates the two, and carries the original's explicit options to the copy.
    _explicit_names: InitVar[frozenset[str]] = frozenset()

    def __new__(cls, **options: Any) -> Self:
        explicit_names = set(takewhile(lambda name: name != "_explicit_names", options))
        known_names = [option_field.name for option_field in fields(cls)]
        for name in sorted(explicit_names.difference(known_names)):
            suggestion = suggest_closest_match(f"--{name}", (f"--{known_name}" for known_name in known_names))
            raise InputError(f"unknown option --{name}{suggestion}")
        self = super().__new__(cls)
        vars(self)["_explicit_names"] = frozenset(explicit_names.union(options.get("_explicit_names", ())))
        return self

    def __post_init__(self, _explicit_names: frozenset[str]) -> None:
        for option_field in fields(self):
            name = option_field.name
            value = getattr(self, name)
            try:
                vars(self)[name] = _parse_value(option_field, value)
            except ValueError as error:
                flag = f"--{name}" if value is True else f"--{name}={value}"
                raise InputError(f"{flag}: expected {error}") from None
        self.validate_combination()

    def validate_combination(self) -> None:
        """Raise `InputError` if options conflict, or if one has no effect."""

    def to_dict(self, group: "type[Options] | None" = None) -> dict[str, Any]:
        """Return all options by name, or only those of the base class `group`."""
        return {option_field.name: getattr(self, option_field.name) for option_field in fields(group or self)}

    def get_explicit_options(self, group: "type[Options] | None" = None) -> dict[str, Any]:
        """Return the entries of `to_dict(group)` that the caller passed."""
        explicit_names = vars(self)["_explicit_names"]
        return {name: value for name, value in self.to_dict(group).items() if name in explicit_names}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which `defaults` set the options that the caller did not pass."""
        return type(self)(**{**defaults, **self.get_explicit_options()})
