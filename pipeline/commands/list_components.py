"""`sea-eval list`: every name that an audit file can use, with its description."""

from collections.abc import Mapping

from sea_eval.attackers.losses import LOSSES
from sea_eval.attackers.recipes import RECIPES
from sea_eval.attackers.selections import SELECTIONS
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.evaluators.local.defences import DEFENCES
from sea_eval.evaluators.prompts import PROMPTS
from sea_eval.evaluators.registry import TARGET_KINDS, get_adapter_class
from sea_eval.pipeline.reporting.tables import Table
from sea_eval.pipeline.studies.config import get_study_titles
from sea_eval.zoo.pools import POOLS


def list_components() -> list[Table]:
    """Return one table of names and one-line descriptions for each registry."""
    sections = {
        "Pools": {name: _describe_pool(pool) for name, pool in POOLS.items()},
        "Recipes": {name: recipe.summary for name, recipe in RECIPES.items()},
        "Selections": _describe_classes(SELECTIONS),
        "Strategies": _describe_classes(STRATEGIES),
        "Techniques": _describe_classes(TECHNIQUES),
        "Losses": _describe_classes(LOSSES),
        "Target kinds": _describe_classes({kind: get_adapter_class(kind) for kind in TARGET_KINDS}),
        "Defences": _describe_classes(DEFENCES),
        "Prompts": {name: prompt.text for name, prompt in PROMPTS.items()},
        "Studies": get_study_titles(),
    }
    headings = ["Name", "Description"]
    return [Table(title, headings, list(rows.items())) for title, rows in sections.items()]


def _describe_pool(pool: tuple[str, ...]) -> str:
    return f"{len(pool)} models: {', '.join(pool[:5])}{', …' if len(pool) > 5 else ''}"


def _describe_classes(registry: Mapping[str, type]) -> dict[str, str]:
    """Return the first docstring line of each class. A base class's docstring is never used."""
    return {name: (cls.__doc__ or "").strip().partition("\n")[0] for name, cls in registry.items()}
