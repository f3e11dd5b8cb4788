"""The base class, field types and validation shared by all sections of an audit file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.files import expand_user_path, read_text


class Settings(BaseModel):
    """An immutable config section that rejects an unknown key and suggests the closest one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, section: Any) -> Any:
        if isinstance(section, dict):
            for key in section:
                if key not in cls.model_fields:
                    raise create_unknown_name_error("key", key, cls.model_fields)
        return section


def resolve_audit_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the audit file's directory, which the validation context holds."""
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return (directory / expand_user_path(path)).resolve()


AuditPath = Annotated[Path, AfterValidator(resolve_audit_path)]


def _read_class_file(classes: Any, info: ValidationInfo) -> Any:
    if not isinstance(classes, str | Path):
        return classes
    text = read_text(resolve_audit_path(Path(classes), info))
    return [line for line in text.splitlines() if line.strip()]


def _validate_class_count(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(classes) < 2:
        raise ValueError(
            f"needs at least two names, one for each output (in a file, one per line);"
            f" got {list(classes)}"
        )
    return classes


# A list of names, or the path of a text file with one name per line.
ClassNames = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(_read_class_file),
    AfterValidator(_validate_class_count),
]

SettingsT = TypeVar("SettingsT", bound=Settings)


def validate_settings(
    settings_type: type[SettingsT],
    values: Mapping[str, Any],
    directory: Path,
    file: Path | None = None,
) -> SettingsT:
    """Validate raw config values.

    Args:
        settings_type: The class to instantiate.
        values: The user-supplied keys and values.
        directory: The directory against which relative paths are resolved.
        file: The file that `values` came from, for error messages.

    Raises:
        InputError: A value is invalid. The message names the first invalid key.
    """
    try:
        return settings_type.model_validate(values, context={"directory": directory, "file": file})
    except ValidationError as error:
        raise InputError(f"{file.name + ': ' if file else ''}{_format_error(error)}") from None


def _format_error(error: ValidationError) -> str:
    details = error.errors(include_url=False)[0]
    error_type, value = details["type"], details["input"]
    # Indices start at 1, as a reader of the file counts its sections.
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    key = "".join(parts).removeprefix(".")
    if error_type == "missing":
        return f"{key} is missing"
    if error_type == "tuple_type" and isinstance(value, dict):
        return f"{key} must be an array of tables; start each table with [[{key}]]"
    # The value is not quoted, since a rejected URL or header may contain a credential.
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    is_quoted_number = isinstance(value, str) and value.replace(".", "", 1).isdecimal()
    if is_quoted_number and error_type in ("int_type", "float_type"):
        message += "; write it without quotes"
    return f"{key}: {message}" if key else message
