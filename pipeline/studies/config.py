"""The schema of a study file, and its loader: `extends`, `[small]` and overrides."""

import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sea_eval import plugins
from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.files import expand_user_path
from sea_eval.pipeline.config.loader import read_toml
from sea_eval.pipeline.scoring.metrics import MetricName
from sea_eval.settings import AuditPath, Settings, validate_settings

RawConfig = dict[str, Any]  # parsed TOML that is not yet validated

SCALES = ("paper", "small")
_BUILT_IN_DIRECTORY = Path(__file__).with_name("built_in")
_BASE_NAME = "common"  # the defaults of all built-in studies; not a study itself
# The number of levels of each section that a later layer merges rather than replaces.
_MERGE_DEPTHS = {"data": 1, "attack": 1, "grid": 2}


class PublishedResults(Settings):
    """The `[published]` section: the paper's values, one per column for each cell name."""

    columns: tuple[str, ...] = ()
    rows: dict[str, tuple[float, ...]] = Field(default_factory=dict)

    def get_row(self, cell_name: str) -> dict[str, float]:
        """Return the published values of a cell by column; empty if there are none."""
        return dict(zip(self.columns, self.rows.get(cell_name, ()), strict=False))

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        for name, row in self.rows.items():
            if len(row) != len(self.columns):
                raise ValueError(
                    f"the row {name!r} must have one value per column ({len(self.columns)});"
                    f" got {len(row)}"
                )
        return self


class StudyConfig(Settings):
    """A study file with all its layers merged.

    Attributes:
        measure: The attack success rate, the gradient diversity, or the distinct model count.
        success: The metric of untargeted attacks. Targeted attacks always use "hit".
        seeds: The number of repetitions of each cell.
        data: The `[data]` section of the study's audits.
        targets: Column headings of the paper, or `[[targets]]` entries.
        side_targets: Targets that are reported but excluded from the mean.
        attack: The `[[attacks]]` keys that all cells share.
        grid: The attack keys of each label, by axis.
        skip: Selectors, such as "MI / SEA", of cells to omit.
        compare: Pairs of labels of one axis, whose paired differences are reported.
        plot: The columns to plot. The default depends on `measure`.
    """

    title: str
    measure: Literal["success", "diversity", "models"] = "success"
    success: MetricName = "misclassified"
    seeds: int = Field(default=1, ge=1, strict=True)
    device: str = "auto"
    model_folder: AuditPath | None = None
    data: RawConfig = Field(default_factory=dict)
    targets: tuple[str | RawConfig, ...] = ()
    side_targets: tuple[str | RawConfig, ...] = ()
    attack: RawConfig = Field(default_factory=dict)
    grid: dict[str, dict[str, RawConfig]] = Field(min_length=1)
    skip: tuple[str, ...] = ()
    compare: tuple[tuple[str, str], ...] = ()
    plot: tuple[Literal["Mean", "Minutes", "GB"], ...] = ()
    published: PublishedResults = PublishedResults()

    @field_validator("measure", "success", mode="before")
    @classmethod
    def _normalize_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class Study:
    """A study at one scale. `directory` is the base of relative paths, secrets and plugins."""

    name: str
    scale: str
    directory: Path
    config: StudyConfig

    @property
    def heading(self) -> str:
        return f"{self.name}: {self.config.title}{', small scale' if self.scale == 'small' else ''}"


def get_study_titles() -> dict[str, str]:
    """Return the titles of the built-in studies by name: tables, then figures, then the rest."""
    names = sorted((path.stem for path in _BUILT_IN_DIRECTORY.glob("*.toml")), key=_get_sort_key)
    return {name: _read_built_in(name)["title"] for name in names if name != _BASE_NAME}


def load_study(source: str, scale: str = "paper", overrides: RawConfig | None = None) -> Study:
    """Load and validate a study.

    Args:
        source: The name of a built-in study, or the path of a study file.
        scale: One of `SCALES`. "small" applies the `[small]` sections.
        overrides: Study file keys that take precedence over all files.

    Raises:
        InputError: `source` or `scale` is unknown, or the study is invalid.
    """
    if scale not in SCALES:
        raise create_unknown_name_error("scale", scale, SCALES)
    path = expand_user_path(source)
    if path.is_file():
        name, directory, user_files = path.stem, path.resolve().parent, [read_toml(path)]
        parent = user_files[0].pop("extends", None)
        built_in_files = _read_inheritance_chain(_resolve_study_name(str(parent))) if parent else []
    elif path.suffix.lower() == ".toml":
        raise InputError(f"{path} is not a file; specify a study file or a built-in study")
    else:
        name, directory, user_files = _resolve_study_name(source), Path.cwd(), []
        built_in_files = _read_inheritance_chain(name)
    # The user's keys apply at both scales, so they follow the built-in `[small]` sections.
    layers = []
    for files in (built_in_files, user_files):
        small_sections = [file.pop("small") for file in files if "small" in file]
        layers += files + (small_sections if scale == "small" else [])
    if scale == "small" and len(layers) == len(built_in_files + user_files):
        raise InputError(f"{path.name} has no [small] section; add one, or omit --scale")
    if not all(isinstance(layer, dict) for layer in layers):
        raise InputError(f"{path.name}: small must be a section with the header [small]")
    plugins.set_search_directory(directory)
    raw_config = reduce(_apply_layer, [*layers, overrides or {}], {"title": name})
    config = validate_settings(StudyConfig, raw_config, directory, path if user_files else None)
    return Study(name, scale, directory, config)


def _get_sort_key(name: str) -> tuple[bool, bool, int]:
    prefix = name.rstrip("0123456789")
    return prefix != "table", prefix != "figure", int(name.removeprefix(prefix) or 0)


def _resolve_study_name(raw_name: str) -> str:
    """Convert a spelling such as "Fig. 5" to the name of a built-in study."""
    name = re.sub(r"^fig(?=\d)", "figure", re.sub(r"[\s._-]", "", raw_name.lower()))
    if name not in (titles := get_study_titles()):
        raise create_unknown_name_error(
            "study", name if re.search(r"\d", name) else raw_name, titles
        )
    return name


def _read_built_in(name: str) -> RawConfig:
    return read_toml(_BUILT_IN_DIRECTORY / f"{name}.toml")


def _read_inheritance_chain(name: str) -> list[RawConfig]:
    """Read a built-in study and the files that it extends, base first."""
    file = _read_built_in(name)
    parents = [] if name == _BASE_NAME else _read_inheritance_chain(file.pop("extends", _BASE_NAME))
    return [*parents, file]


def _apply_layer(base: RawConfig, layer: RawConfig) -> RawConfig:
    if isinstance(layer.get("grid"), dict):
        layer = layer | {"grid": {axis.lower(): labels for axis, labels in layer["grid"].items()}}
    return base | {
        key: _merge_values(base.get(key), layer[key], _MERGE_DEPTHS.get(key, 0)) for key in layer
    }


def _merge_values(base: Any, layer: Any, depth: int) -> Any:
    """Merge `depth` levels of `layer` into `base`. The value False deletes an inherited dict."""
    if not (depth and isinstance(base, dict) and isinstance(layer, dict)):
        return layer
    merged = base | {key: _merge_values(base.get(key), layer[key], depth - 1) for key in layer}
    deleted = {key for key in layer if layer[key] is False and isinstance(base.get(key), dict)}
    return {key: value for key, value in merged.items() if key not in deleted}
