"""Lookup of API keys in the environment and in the secrets file."""

import os
import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from sea_eval.errors import InputError
from sea_eval.evaluators.redaction import register_secret
from sea_eval.files import expand_user_path

SECRETS_FILE_NAME = "secrets.toml"
SECRETS_TEMPLATE = files(__package__).joinpath("secrets.example.toml").read_text(encoding="utf-8")


class Secrets:
    """Secrets by name. The environment takes precedence over the secrets file.

    Args:
        values: The contents of the secrets file.
        directory: The directory of the secrets file.
    """

    def __init__(self, values: Mapping[str, str] | None = None, directory: Path = Path()) -> None:
        self._values = {name: value.strip() for name, value in (values or {}).items()}
        self._directory = directory

    def get(self, name: str) -> str | None:
        """Look up an optional secret, and register its value for redaction.

        Returns:
            The value, or None if the secret `name` is unset or blank.

        Raises:
            InputError: The value is not printable ASCII.
        """
        value = _read_environment_variable(name) or self._values.get(name)
        if not value:
            return None
        register_secret(value)
        if not (value.isascii() and value.isprintable()):
            raise InputError(
                f"{name} contains a line break or a non-ASCII character; paste its value again"
            )
        return value

    def require(self, name: str) -> str:
        """Look up a mandatory secret, and register its value for redaction.

        Raises:
            InputError: The secret `name` is unset, blank, or not printable ASCII.
        """
        if value := self.get(name):
            return value
        raise self.build_missing_error(name)

    def get_path(self, name: str) -> Path | None:
        """Return the path that the secret `name` contains, or None if it is unset.

        A relative path in the secrets file is relative to the directory of that file.
        """
        if value := _read_environment_variable(name):
            return expand_user_path(value)
        return (
            self._directory / expand_user_path(value)
            if (value := self._values.get(name, ""))
            else None
        )

    def build_missing_error(self, name: str) -> InputError:
        """Build the error that tells the user where to set the secret `name`."""
        path = self._directory / SECRETS_FILE_NAME
        return InputError(f"{name} is missing; set it in the environment or in {path}")


def load_secrets(directory: Path) -> Secrets:
    """Load secrets.toml from `directory`. Without that file, only the environment is used.

    Raises:
        InputError: The file is unreadable or malformed. The message never quotes its content.
    """
    path = directory / SECRETS_FILE_NAME
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return Secrets(directory=directory)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"\(at (line \d+)", str(error))
        problem = f'is not valid TOML at {line[1] if line else "its end"}; write NAME = "value"'
    else:
        if all(isinstance(value, str) for value in values.values()):
            return Secrets(values, directory)
        problem = 'must contain only lines like NAME = "value", with quotes and no [sections]'
    # Raised outside the handlers, because their exceptions contain the file's content.
    raise InputError(f"{path} {problem}")


def _read_environment_variable(name: str) -> str:
    return os.environ.get(name, "").strip()
