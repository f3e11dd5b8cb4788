"""Validates settings against dataclass annotations, so that the attack runs without pydantic."""

import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from sea_eval import plugins
from sea_eval.errors import InputError, create_unknown_name_error

ComponentT = TypeVar("ComponentT")


@dataclass(frozen=True)
class Range:
    """Inclusive bounds of a numeric setting, as in `Annotated[float, Range(1, 4)]`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"{self.low} to {self.high}"


Count = Annotated[int, Range(1)]  # a positive integer
NonNegativeFloat = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]  # a fraction


def validate_value(key: str, value: Any, annotation: Any) -> Any:
    """Validate a setting against its type annotation.

    Args:
        key: The setting's name, for error messages.
        value: The raw value.
        annotation: `int`, `float`, `bool`, `str` or a `Literal`, possibly optional or annotated
            with a `Range`. Any other annotation accepts every value.

    Returns:
        `value`, with a number converted to the annotated type.

    Raises:
        InputError: `value` has the wrong type or is out of range.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return None if value is None else validate_value(key, value, arguments[0])
    if origin is Annotated:
        value = validate_value(key, value, arguments[0])
        for bounds in arguments[1:]:
            if isinstance(bounds, Range) and not bounds.low <= value <= bounds.high:
                raise InputError(f"{key} must be {bounds}, not {value}")
    elif origin is Literal and value not in arguments:
        raise create_unknown_name_error(key, str(value), map(str, arguments))
    elif annotation in (int, float):
        if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"{key} must be a number, not {value!r}")
        if annotation is int and value % 1:
            raise InputError(f"{key} must be an integer, not {value}")
        return annotation(value)
    elif annotation in (bool, str) and not isinstance(value, annotation):
        expected = "true or false" if annotation is bool else "a string"
        raise InputError(f"{key} must be {expected}, not {value!r}")
    return value


def build_component(
    spec: Any, registry: Mapping[str, type[ComponentT]], base_class: type[ComponentT]
) -> ComponentT:
    """Instantiate a selection, strategy, technique or loss.

    Args:
        spec: A name, or a mapping of `name` and the component's settings. The name is a key of
            `registry` or a `python:module:name` reference.
        registry: The built-in component classes, by name.
        base_class: The dataclass that the component must subclass.

    Raises:
        InputError: The name is unknown, or a setting is unknown, missing or invalid.
    """
    kind = base_class.__name__.lower()
    name, values = _parse_spec(spec, kind)
    component_class: Any = plugins.resolve_component(name, registry, kind)
    if not (isinstance(component_class, type) and issubclass(component_class, base_class)):
        public_path = f"{base_class.__module__.removesuffix('.base')}.{base_class.__name__}"
        raise InputError(f"{kind} {name!r} must be a subclass of {public_path}")
    setting_fields = _get_setting_fields(component_class)
    if unknown_keys := sorted(values.keys() - setting_fields.keys()):
        name_error = create_unknown_name_error("setting", unknown_keys[0], setting_fields)
        raise InputError(f"{kind} {name!r}: {name_error}")
    for key, field in setting_fields.items():
        if key not in values and field.default is field.default_factory is MISSING:
            raise InputError(
                f"{kind} {name!r} requires the setting {key};"
                f' write {{name = "{name}", {key} = ...}}'
            )
    hints = get_type_hints(component_class, include_extras=True) if values else {}
    return component_class(
        **{key: validate_value(f"{name}.{key}", value, hints[key]) for key, value in values.items()}
    )


def serialize_component(spec: Any, component: object) -> dict[str, Any]:
    """Return the name in `spec` and every setting of `component` as a dict of JSON values.

    Raises:
        InputError: A setting is not JSON serializable.
    """
    name, _ = _parse_spec(spec, "component")
    values = {key: getattr(component, key) for key in _get_setting_fields(component)}
    try:
        return dict(json.loads(json.dumps({"name": name} | values)))
    except TypeError as error:
        raise InputError(f"the settings of {name!r} must be JSON serializable: {error}") from error


def _parse_spec(spec: Any, kind: str) -> tuple[str, dict[str, Any]]:
    """Split `spec` into the normalized component name and the raw settings."""
    values = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = values.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f"a {kind} must be a name, or a table with the key name, not {spec!r}")
    return name if name.startswith(plugins.PREFIX) else name.lower(), values


def _get_setting_fields(component: Any) -> dict[str, Field[Any]]:
    return {field.name: field for field in fields(component) if field.init}
