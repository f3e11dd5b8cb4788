"""Expanding a study's grid to cells: one attack per combination of axis labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.pipeline.config.attack import expand_surrogates
from sea_eval.pipeline.studies.config import RawConfig, StudyConfig
from sea_eval.zoo.pools import DEFAULT_POOL


@dataclass(frozen=True)
class Cell:
    """One attack of a study.

    Attributes:
        labels: One label from each axis.
        attack: The keys of an `[[attacks]]` entry, without `surrogates`.
        surrogates: One raw entry per surrogate model.
        limit: The maximum number of images.
    """

    labels: tuple[str, ...]
    attack: RawConfig
    surrogates: tuple[Any, ...]
    limit: int | None

    @property
    def name(self) -> str:
        return " / ".join(self.labels)


def build_cells(
    config: StudyConfig, only: Sequence[str] = (), limit: int | None = None
) -> list[Cell]:
    """Build the cells of a study.

    Args:
        config: The study.
        only: Selectors such as "MI / SEA". If there are any, a cell must match one of them.
        limit: An upper bound on each cell's number of images.

    Raises:
        InputError: The grid, a cell or a selector is invalid, or no cell is selected.
    """
    cells = []
    for labels in iter_cell_labels(config, only):
        with prefix_errors(" / ".join(labels)):
            cells.append(_build_cell(config, labels, limit))
    if not cells:
        raise InputError("no cell is selected; check grid, skip and --only")
    return cells


def iter_cell_labels(config: StudyConfig, only: Sequence[str] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the labels of each cell that `only` selects and `config.skip` does not."""
    all_labels = [label for axis in config.grid.values() for label in axis]
    for label, count in Counter(map(_normalize_label, all_labels)).items():
        if count > 1 or "/" in label:
            raise InputError(f"grid: the label {label!r} must be unique and must not contain /")
    for first, second in config.compare:
        for label in {first, second}.difference(all_labels):
            raise InputError(f"compare: {create_unknown_name_error('label', label, all_labels)}")
        if not any(first in axis and second in axis for axis in config.grid.values()):
            raise InputError(f"compare: {first!r} and {second!r} must be labels of one axis")
    excluded = [_parse_selector("skip", selector, all_labels) for selector in config.skip]
    included = [_parse_selector("--only", selector, all_labels) for selector in only] or [set()]
    for labels in product(*config.grid.values()):
        matches = set(map(_normalize_label, labels)).issuperset
        if any(map(matches, included)) and not any(map(matches, excluded)):
            yield labels


def find_compared_pairs(config: StudyConfig, cells: Sequence[Cell]) -> list[tuple[Cell, Cell]]:
    """Return the pairs of `cells` that differ only in a pair of labels in `config.compare`."""
    return [
        (cell, other)
        for first, second in config.compare
        for cell, other in product(cells, cells)
        if first in cell.labels
        and other.labels == tuple(second if label == first else label for label in cell.labels)
    ]


@contextmanager
def prefix_errors(cell_name: str) -> Iterator[None]:
    """Prefix the message of an `InputError` raised in the block with `cell_name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cell {cell_name!r}: {error}") from None


def _build_cell(config: StudyConfig, labels: tuple[str, ...], max_images: int | None) -> Cell:
    entries = [axis[label] for axis, label in zip(config.grid.values(), labels, strict=True)]
    for key, count in Counter(key for entry in entries for key in entry).items():
        if count > 1:
            raise InputError(f"{count} axes set {key}; set it on only one axis")
    attack = config.attack | {key: value for entry in entries for key, value in entry.items()}
    if reserved_keys := attack.keys() & {"name", "seed", "images", "model_folder"}:
        raise InputError(f"{min(reserved_keys)} is not allowed in a study's attack; remove it")
    limit = _validate_count("limit", attack.pop("limit", config.data.get("limit")))
    surrogates = expand_surrogates(attack.pop("surrogates", DEFAULT_POOL))
    pool_size = _validate_count("first", attack.pop("first", None))
    if pool_size and pool_size > len(surrogates):
        raise InputError(f"first = {pool_size} exceeds the {len(surrogates)} surrogates; lower it")
    limit = min(filter(None, [limit, max_images]), default=None)
    return Cell(labels, attack, tuple(surrogates[:pool_size]), limit)


def _validate_count(key: str, value: Any) -> int | None:
    if value is None or (type(value) is int and value > 0):
        return value
    raise InputError(f"{key} must be a positive integer; got {value!r}")


def _parse_selector(key: str, selector: str, all_labels: Sequence[str]) -> set[str]:
    """Return the normalized labels in a selector such as "MI / SEA". A match has all of them."""
    for label in selector.split("/"):
        if _normalize_label(label) not in map(_normalize_label, all_labels):
            raise InputError(
                f"{key}: {create_unknown_name_error('label', label.strip(), all_labels)}"
            )
    return set(map(_normalize_label, selector.split("/")))


def _normalize_label(label: str) -> str:
    return "".join(label.casefold().split())
