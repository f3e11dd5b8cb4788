"""Resolves component names: a key of a built-in registry, or a `python:module:name` reference."""

import hashlib
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from sea_eval.errors import InputError, create_unknown_name_error

PREFIX = "python:"

_search_directory: Path | None = None
_user_module_names: set[str] = set()


def set_search_directory(directory: Path) -> None:
    """Import the user's modules from `directory`, and unload those of the previous directory."""
    global _search_directory
    if directory != _search_directory:
        # Two audits in one process may each have a `models.py`.
        while _user_module_names:
            sys.modules.pop(_user_module_names.pop(), None)
        _search_directory = directory


def resolve_component(name: str, registry: Mapping[str, Any], category: str) -> Any:
    """Return the registry entry `name`, or the user's object if `name` is a `python:` reference.

    Args:
        name: A key of `registry`, or `python:module:name`.
        registry: The built-in components.
        category: What the registry holds, such as "technique", for error messages.

    Raises:
        InputError: The name is unknown, or the reference cannot be imported.
    """
    if name.startswith(PREFIX):
        return load_reference(name)
    if name not in registry:
        raise create_unknown_name_error(category, name, registry)
    return registry[name]


def load_reference(reference: str) -> Any:
    """Return the object that `python:module:name` refers to, or raise `InputError`."""
    module, attribute = _import_reference(reference)
    if not hasattr(module, attribute):
        public_names = (name for name in vars(module) if not name.startswith("_"))
        raise InputError(
            f"{reference}: {create_unknown_name_error('name', attribute, public_names)}"
        )
    return getattr(module, attribute)


def hash_module_source(reference: str) -> str:
    """Return the SHA-256 of the source file of the module in `python:module:name`."""
    module, _ = _import_reference(reference)
    if (source_path := getattr(module, "__file__", None)) is None:
        raise InputError(
            f"{reference}: module {module.__name__} has no source file; refer to a .py file instead"
        )
    return hashlib.sha256(Path(source_path).read_bytes()).hexdigest()


def _import_reference(reference: str) -> tuple[ModuleType, str]:
    """Return the imported module of `reference`, and the name of its attribute."""
    module_name, _, attribute = reference.removeprefix(PREFIX).partition(":")
    if not module_name or not attribute:
        raise InputError(f"{reference!r} must have the form python:module:name")
    if module_name in sys.modules:
        return sys.modules[module_name], attribute
    directory = _search_directory or Path.cwd()
    previously_imported = set(sys.modules)
    importlib.invalidate_caches()
    # Only during this import, so that the user's files never shadow a library imported later.
    sys.path.insert(0, str(directory))
    try:
        return importlib.import_module(module_name), attribute
    except Exception as error:
        raise InputError(f"{reference}: cannot import {module_name}: {error!r}") from error
    finally:
        sys.path.remove(str(directory))
        for name in set(sys.modules) - previously_imported:
            top_level = directory / name.partition(".")[0]
            if top_level.is_dir() or top_level.with_suffix(".py").is_file():
                _user_module_names.add(name)
