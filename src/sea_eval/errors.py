"""The exception for invalid input that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 25


class InputError(ValueError):
    """Invalid input. The message names the key or file, and is shown without a traceback."""


def create_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Create the error for an unknown name, suggesting the closest valid name or listing them all.

    Args:
        category: What the name denotes, such as "recipe".
        name: The name that the user supplied.
        valid_names: The names that would have been accepted.
    """
    choices = sorted(valid_names)
    by_lower_case = {choice.lower(): choice for choice in choices}
    hint = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= _MAX_LISTED_NAMES else ""
    if closest := get_close_matches(name.lower(), by_lower_case, n=1):
        hint = f"; did you mean {by_lower_case[closest[0]]!r}?"
    return InputError(f"unknown {category} {name!r}{hint}")
