"""One `[[attacks]]` entry: a recipe and its surrogates, or a directory of external images."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from sea_eval.attackers.recipes import DEFAULT_RECIPE, resolve
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.evaluators.model_settings import ModelSettings
from sea_eval.settings import AuditPath, Settings
from sea_eval.zoo.pools import DEFAULT_POOL, POOLS

_SETTING_KEYS = {field.name for field in fields(AttackSettings)}
_EXTERNAL_IMAGE_KEYS = {"name", "images", "epsilon", "seed", "device"}


def _validate_directory_name(name: str) -> str:
    if not (0 < len(name) <= 60 and name[0].isalnum()) or any(
        not (character.isalnum() or character in " _-.,+=()") for character in name
    ):
        raise ValueError(
            f"{name!r} is not a valid directory name; use up to 60 letters, digits, spaces and"
            " _-.,+=(), starting with a letter or digit"
        )
    return name


DirectoryName = Annotated[str, AfterValidator(_validate_directory_name)]


class AttackConfig(Settings):
    """One `[[attacks]]` entry. The field names are stored in manifest.json.

    Attributes:
        name: The name of the arm, and of its image directory.
        recipe: The recipe that supplies the default settings.
        surrogates: The surrogate models, with pool names expanded. Empty if `images` is set.
        images: A directory of images that another tool crafted.
        target_class: "labels", "random", or a class name of the surrogates.
        device: The device that crafts the images.
        batch_size: Images per batch. None selects it automatically.
        overrides: The entry's `AttackSettings` keys, with their user-supplied values.
        settings: `recipe` and `overrides`, resolved for the number of surrogates.
    """

    name: DirectoryName = "sea"
    recipe: str | None = None
    surrogates: tuple[ModelSettings, ...] = ()
    images: AuditPath | None = None
    target_class: str | None = None
    device: str = "auto"
    batch_size: int | None = Field(default=None, ge=1, strict=True)
    overrides: dict[str, Any]
    # `AttackSettings` validates itself, so pydantic stores the instance unchanged.
    settings: Annotated[AttackSettings, PlainValidator(lambda value: value), Field(exclude=True)]

    def replace_settings(self, settings: AttackSettings) -> Self:
        """Return a copy that uses `settings`, such as those stored by an earlier run."""
        resolved = settings if self.images else settings.resolve_for_pool(len(self.surrogates))
        return self.model_copy(update={"settings": resolved})

    @model_validator(mode="before")
    @classmethod
    def _resolve_entry(cls, entry: Any) -> Any:
        """Convert a raw entry to field values, which include `overrides` and `settings`."""
        if not isinstance(entry, dict):
            return entry
        field_keys = cls.model_fields.keys() - {"overrides", "settings"}
        valid_keys = field_keys | _SETTING_KEYS | {"model_folder"}
        for key in entry.keys() - valid_keys:
            raise create_unknown_name_error("key", key, valid_keys)
        values = {key: value for key, value in entry.items() if key in field_keys}
        overrides = {key: value for key, value in entry.items() if key in _SETTING_KEYS}
        if "images" in entry and (unused_keys := entry.keys() - _EXTERNAL_IMAGE_KEYS):
            raise ValueError(f"{min(unused_keys)!r} does not apply when images is set; remove it")
        settings = resolve(str(entry.get("recipe") or DEFAULT_RECIPE).strip(), overrides)
        if entry.get("images") is None:
            values["surrogates"] = _build_surrogate_entries(entry)
            settings = settings.resolve_for_pool(len(values["surrogates"]))
        if not settings.targeted and entry.get("target_class") is not None:
            raise ValueError(
                f"target_class = {entry['target_class']!r} requires a targeted attack,"
                ' such as recipe = "targeted"'
            )
        return values | {"overrides": overrides, "settings": settings}


def expand_surrogates(surrogates: Any) -> list[Any]:
    """Expand the value of `surrogates` to one entry per model.

    Args:
        surrogates: A pool name, a model name, a model's dict, or a list of those.

    Returns:
        A dict for each model. Values of other types pass through, for pydantic to reject.

    Raises:
        InputError: A string is neither a model name nor the name of a pool.
    """
    models: list[Any] = []
    for entry in surrogates if isinstance(surrogates, list | tuple) else [surrogates]:
        if not isinstance(entry, str):
            models.append(entry)
        elif ":" in entry:
            models.append({"model": entry})
        elif (pool_name := entry.strip().lower()) in POOLS:
            models += [{"model": name} for name in POOLS[pool_name]]
        else:
            raise InputError(
                f"surrogates: {create_unknown_name_error('pool', entry, POOLS)}"
                " (a model name starts with timm:, hf:, folder: or python:)"
            )
    return models


def _build_surrogate_entries(entry: dict[str, Any]) -> list[Any]:
    """Expand an attack's surrogates, with its `model_folder` as their default."""
    if not (models := expand_surrogates(entry.get("surrogates", DEFAULT_POOL))):
        raise ValueError("surrogates is empty; specify a pool or at least one model")
    defaults = {"model_folder": entry["model_folder"]} if entry.get("model_folder") else {}
    return [defaults | model if isinstance(model, dict) else model for model in models]
