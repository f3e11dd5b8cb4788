"""Recipes: named presets of attack settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError, create_unknown_name_error


@dataclass(frozen=True)
class Recipe:
    """A preset of attack settings.

    Attributes:
        summary: The one-line description that `sea-eval list` prints.
        settings: The values that differ from the defaults of `AttackSettings`.
        step_fraction: The default step size as a fraction of epsilon, if it scales with epsilon.
    """

    summary: str
    settings: Mapping[str, Any]
    step_fraction: float | None = None


_TUNED_SETTINGS = {
    "per_step": 1,
    "selection": "shuffle",
    "techniques": ("midway", {"name": "ti", "size": 5}, "sgm", "soft-relu", "view"),
}
RECIPES = {
    "strong": Recipe(
        "Highest transfer success: 40 steps, one surrogate per step.",
        _TUNED_SETTINGS | {"steps": 40},
        step_fraction=0.5,
    ),
    "fast": Recipe("The techniques of strong in 10 steps.", _TUNED_SETTINGS, step_fraction=0.5),
    "paper": Recipe("The paper's Algorithm 1: random surrogates, momentum, 10 steps.", {}),
    "targeted": Recipe(
        "The paper's Table 7: DI-TI-MI toward a target class, 100 steps of 2 levels.",
        {"targeted": True, "techniques": ("di", "ti"), "steps": 100, "step_size": 2},
    ),
}
DEFAULT_RECIPE = "strong"


def resolve(recipe: str, overrides: Mapping[str, object]) -> AttackSettings:
    """Build the settings of a recipe.

    Args:
        recipe: A key of `RECIPES`.
        overrides: Raw values of `AttackSettings` fields, which replace the recipe's.

    Returns:
        The validated settings.

    Raises:
        InputError: The recipe or a key is unknown, a value is invalid, or an override would have
            no effect under this recipe.
    """
    if recipe not in RECIPES:
        raise create_unknown_name_error("recipe", recipe, RECIPES)
    valid_keys = [field.name for field in fields(AttackSettings)]
    if unknown_keys := [key for key in overrides if key not in valid_keys]:
        raise create_unknown_name_error("key", unknown_keys[0], valid_keys)
    values: dict[str, Any] = {**RECIPES[recipe].settings, **overrides}
    # Settings that a technique implies replace the recipe's, but must agree with `overrides`.
    for technique in (
        AttackSettings(techniques=values.get("techniques", ())).build_components().techniques
    ):
        for key, value in technique.implied_settings.items():
            if overrides.get(key, value) != value:
                raise InputError(
                    f"techniques implies {key} = {value}, but {key} = {overrides[key]!r};"
                    f" remove the key {key}"
                )
            values[key] = value
    settings = AttackSettings(**values)
    if (
        settings.per_step == 1
        and "per_step" not in overrides
        and settings.strategy != AttackSettings().strategy
    ):
        raise InputError(
            f"recipe {recipe!r} sets per_step = 1, but strategy = {values.get('strategy')!r}"
            ' combines several surrogates; set per_step, or recipe = "paper"'
        )
    replaces_components = overrides.keys() & {"techniques", "strategy"}
    uses_midway = "midway" in values.get("techniques", ())
    if "step_size" in overrides and uses_midway and not replaces_components:
        raise InputError(
            f"step_size = {overrides['step_size']!r} has no effect in recipe {recipe!r}, whose"
            " result is epsilon times the sign of the momentum; remove step_size, or set"
            ' recipe = "paper"'
        )
    if (fraction := RECIPES[recipe].step_fraction) and settings.step_size is None:
        return replace(settings, step_size=settings.epsilon * max(fraction, 1 / settings.steps))
    return settings
