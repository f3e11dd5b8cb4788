"""Loading an audit file. Any invalid input raises one `InputError` with a hint."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sea_eval import plugins
from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.files import expand_user_path, read_text
from sea_eval.pipeline.config.audit import Audit
from sea_eval.settings import validate_settings

# Keys whose values are built-in names, and therefore case-insensitive.
_ENUM_KEYS = {
    *("kind", "recipe", "selection", "strategy", "techniques"),
    *("loss", "precision", "device", "fit", "metric"),
}
# Common TOML syntax errors and their hints. The line is never quoted: it may contain a token.
_SYNTAX_HINTS = {
    r"\xa0": "replace the no-break spaces with ordinary spaces",
    r"[“”]": "replace the curly quotes with straight quotes",
    r"^```": "remove the code fence",
    r"\r(?!\n)": "replace the classic Mac line endings (CR) with LF",
    r"^[\w. ]+= *(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"^[\w. ]+= *\d+,\d": "write numbers with a decimal point and no commas",
}


def load_audit(
    path: str | Path | Mapping[str, Any],
    *,
    limit: int | None = None,
    targets: list[str] | None = None,
) -> Audit:
    """Load and validate an audit, without loading a model or querying a target.

    Args:
        path: A TOML audit file, or a mapping with the same structure. Relative paths are resolved
            against the file's directory, or against the working directory for a mapping.
        limit: Overrides `data.limit`, the maximum number of images.
        targets: The names of the targets to keep. The default keeps all.

    Returns:
        The audit, for `run_audit` or `craft_audit`.

    Raises:
        InputError: The file is missing or invalid, or `targets` contains an unknown name.
    """
    file = None if isinstance(path, Mapping) else expand_user_path(path).absolute()
    raw_config = {"name": "audit", **path} if isinstance(path, Mapping) else read_audit_file(path)
    if limit is not None and isinstance(raw_config.get("data"), dict):
        raw_config["data"] = raw_config["data"] | {"limit": limit}
    directory = file.parent.resolve() if file else Path.cwd()
    plugins.set_search_directory(directory)
    audit = validate_settings(Audit, raw_config, directory, file)
    if not targets:
        return audit
    target_names = {target.name for target in audit.targets}
    for name in set(targets) - target_names:
        raise create_unknown_name_error("target", name, target_names)
    selected = tuple(target for target in audit.targets if target.name in targets)
    return audit.model_copy(update={"targets": selected})


def read_audit_file(file: str | Path) -> dict[str, Any]:
    """Parse an audit file without validating it. `name` defaults to the file's stem."""
    path = expand_user_path(file)
    return {"name": re.sub(r"\W+", "-", path.stem).strip("-_")} | read_toml(path)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse an audit or study file, converting keys and built-in names to lower case.

    Raises:
        InputError: `path` is not a file, is not valid TOML, or has a duplicate key.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file; `sea-eval init` creates an audit file")
    text = read_text(path)
    try:
        return dict(_normalize_keys(tomllib.loads(text), depth=2))
    except tomllib.TOMLDecodeError as error:
        hints = [hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, text, re.M)]
        if re.search("escape|hex", str(error), re.IGNORECASE):
            hints.insert(0, "in a path, write / for \\")
        raise InputError("; ".join([f"{path.name} is not valid TOML: {error}", *hints])) from None


def _normalize_keys(value: Any, depth: int) -> Any:
    """Lower-case the keys of `depth` levels. Deeper keys, such as headers, are user-defined."""
    if isinstance(value, list):
        return [_normalize_keys(item, depth) for item in value]
    if not isinstance(value, dict) or depth == 0:
        return value
    normalized = {}
    for raw_key, item in value.items():
        if (key := raw_key.strip().lower()) in normalized:
            raise InputError(f"duplicate key {key!r}: keys are case-insensitive; remove one")
        normalized[key] = (
            _normalize_enum_value(item) if key in _ENUM_KEYS else _normalize_keys(item, depth - 1)
        )
    return normalized


def _normalize_enum_value(value: Any) -> Any:
    """Lower-case built-in names. A `python:module:name` reference keeps its case."""
    if isinstance(value, list):
        return [_normalize_enum_value(item) for item in value]
    is_builtin_name = isinstance(value, str) and not value.startswith(plugins.PREFIX)
    return value.strip().lower() if is_builtin_name else value
