"""Resolving the rows of a label file to images and classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.pipeline.data.label_csv import LabelCsv, LabelFileError, LabelRow, read_label_csv
from sea_eval.zoo.classes import ClassList

SYNSET_PATTERN = re.compile(r"n\d{8}")

_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d\d?)?", re.IGNORECASE)
# "1.000" is 1 or 1000, depending on the locale.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# An image ID that a spreadsheet converted to a floating-point number.
_FLOAT_ID_PATTERN = re.compile(r"\d+([.,]\d+)?e[-+]\d+|\d+[.,]\d+(e\d+)?|inf", re.IGNORECASE)


class ImageLabels(NamedTuple):
    """The classes of one image. An int is a zero-based index; a str is a synset or class name."""

    label: int | str | None = None
    target_class: int | str | None = None


def read_labels(
    path: Path,
    image_directory: Path,
    image_names: Sequence[str],
    label_base: int | None,
    classes: ClassList | None,
) -> tuple[dict[str, ImageLabels], list[str]]:
    """Read a label file and match its rows to images.

    Args:
        path: The label file.
        image_directory: The directory that contains the images.
        image_names: The POSIX paths of the images, relative to `image_directory`.
        label_base: The index of the first class. None infers it from the file.
        classes: The valid class names. If set, indices are converted to names.

    Returns:
        The labels by image name, and the raw names of the rows that match no image.

    Raises:
        InputError: The file matches no image, or a row is invalid or ambiguous.
    """
    label_csv = read_label_csv(path)
    if not (rows := label_csv.rows):
        raise InputError(f"{path} lists no image; add rows of `filename,label`")
    image_index = _ImageIndex(path, image_directory, image_names)
    matched_names = [image_index.find_image(row) for row in rows]
    if not any(matched_names):
        raise InputError(
            f"{path} matches no image in {image_directory}: its first row is {rows[0].image!r},"
            f" and the first image is {image_names[0]!r}; check data.images and data.labels"
        )
    parser = _LabelParser(path, label_csv, label_base, classes)
    labels: dict[str, ImageLabels] = {}
    first_rows: dict[str, LabelRow] = {}
    missing_names = []
    for row, name in zip(rows, matched_names, strict=True):
        row_labels = parser.parse_row(row)
        if name is None:
            missing_names.append(row.image)
            continue
        first_row = first_rows.setdefault(name, row)
        first_labels = labels.setdefault(name, row_labels)
        if _normalize_name(str(first_labels)) != _normalize_name(str(row_labels)):
            raise LabelFileError(
                path,
                row.line,
                f"{row.image!r} has {_format_labels(row)} here and {_format_labels(first_row)}"
                f" on line {first_row.line}; remove one of the rows",
            )
    return labels, list(dict.fromkeys(missing_names))


def _format_labels(row: LabelRow) -> str:
    suffix = f" with the target class {row.target_class!r}" if row.target_class else ""
    return f"the label {row.label!r}{suffix}"


class _LabelParser:
    """Converts cells to classes. Whether numbers are indices is decided once per column."""

    def __init__(
        self, path: Path, label_csv: LabelCsv, label_base: int | None, classes: ClassList | None
    ) -> None:
        self._path = path
        self._classes = classes
        self._label_indices = self._parse_index_column(
            [(row.line, row.label) for row in label_csv.rows if row.label], label_base
        )
        self._target_indices = self._parse_index_column(
            [(row.line, row.target_class) for row in label_csv.rows if row.target_class], label_base
        )
        self._label_base = self._resolve_label_base(label_base, label_csv.label_base)

    def parse_row(self, row: LabelRow) -> ImageLabels:
        return ImageLabels(
            self._parse_class(row.line, row.label, self._label_indices.get(row.line)),
            self._parse_class(row.line, row.target_class, self._target_indices.get(row.line)),
        )

    def _parse_index_column(
        self, column: list[tuple[int, str]], label_base: int | None
    ) -> dict[int, int]:
        """Return the raw indices of `column` by line number; empty if it contains class names."""
        numbers = [(line, cell) for line, cell in column if _NUMBER_PATTERN.fullmatch(cell)]
        names = [(line, cell) for line, cell in column if not _NUMBER_PATTERN.fullmatch(cell)]
        # Class names may be numeric, such as the speed limits of traffic signs.
        numbers_are_names = self._classes and all(
            self._classes.find_matching_indices(cell) for _, cell in numbers
        )
        if numbers_are_names and (names or label_base is None):
            return {}
        if numbers and names:
            line, cell = min(names, numbers, key=len)[0]
            raise LabelFileError(
                self._path,
                line,
                f"{cell!r} is in a column that mixes indices and names;"
                " use only one form, and an empty cell for no label",
            )
        return {line: self._parse_index(line, cell) for line, cell in numbers}

    def _parse_index(self, line: int, cell: str) -> int:
        value = float(cell.replace(",", "."))
        if value >= 0 and value.is_integer() and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell):
            return int(value)
        raise LabelFileError(
            self._path,
            line,
            f"{cell!r} is not a class index; use digits only, or an empty cell for no label",
        )

    def _resolve_label_base(self, configured_base: int | None, layout_base: int | None) -> int:
        indices = [*self._label_indices.items(), *self._target_indices.items()]
        zero_line = next((line for line, index in indices if index == 0), None)
        if zero_line and configured_base == 1:
            raise LabelFileError(
                self._path,
                zero_line,
                "the index 0 is invalid with data.label_base = 1; set data.label_base = 0",
            )
        if zero_line or not indices:
            return 0
        if (label_base := layout_base if configured_base is None else configured_base) is None:
            raise InputError(
                f"cannot infer whether the indices in {self._path} start at 0 or at 1;"
                " set data.label_base to 0 or 1"
            )
        return label_base

    def _parse_class(self, line: int, cell: str, raw_index: int | None) -> int | str | None:
        if raw_index is not None:
            return self._resolve_index(line, raw_index)
        if SYNSET_PATTERN.fullmatch(cell.lower()):
            return cell.lower()
        if not cell or self._classes is None:
            return cell or None
        if matches := self._classes.find_matching_indices(cell):
            return self._classes.names[matches[0]]
        error = create_unknown_name_error("class", cell, self._classes.names)
        raise LabelFileError(self._path, line, f"the label is not in data.classes: {error}")

    def _resolve_index(self, line: int, raw_index: int) -> int | str:
        index = raw_index - self._label_base
        if self._classes and index >= len(self._classes):
            raise LabelFileError(
                self._path,
                line,
                f"the index {raw_index} with base {self._label_base} is out of range for the"
                f" {len(self._classes)} names in data.classes; check those and data.label_base",
            )
        return self._classes.names[index] if self._classes else index


class _ImageIndex:
    """Looks up an image by its path or a suffix of its path, with or without the extension."""

    def __init__(self, label_path: Path, image_directory: Path, image_names: Sequence[str]) -> None:
        self._label_path = label_path
        self._directory = _normalize_name(image_directory.as_posix())
        self._names = set(image_names)
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_basename: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in image_names:
            normalized = _normalize_name(name)
            for path in (normalized, normalized.rpartition(".")[0]):
                self._by_path[path].append(name)
                self._by_basename[path.rpartition("/")[2]].append((path, name))
        self._unpadded_ids = {name.lstrip("0") for name in self._by_basename if name.isdigit()}

    def find_image(self, row: LabelRow) -> str | None:
        """Return the name of the image that `row` refers to, or None if there is none."""
        if row.image in self._names:
            return row.image
        matches = self._find_matches(re.sub(r"^(\.{0,2}/)+", "", _normalize_name(row.image)))
        if len(matches) > 1:
            raise LabelFileError(
                self._label_path,
                row.line,
                f"{row.image!r} may be {matches[0]!r} or {matches[1]!r};"
                " use the path relative to data.images, with the extension",
            )
        if matches:
            return matches[0]
        if _FLOAT_ID_PATTERN.fullmatch(row.image) or row.image in self._unpadded_ids:
            raise LabelFileError(
                self._label_path,
                row.line,
                f"the ID {row.image!r} matches no image, probably because a spreadsheet converted"
                " it to a number; import the original file with that column as text",
            )
        return None

    def _find_matches(self, query: str) -> list[str]:
        return (
            self._by_path.get(query)
            # TransferAttack's layout, when data.images is the parent of its `images` directory.
            or self._by_path.get(f"images/{query}")
            or [
                name
                for path, name in self._by_basename.get(query.rpartition("/")[2], ())
                if f"/{self._directory}/{path}".endswith(f"/{query}")
            ]
        )


def _normalize_name(name: str) -> str:
    """Normalize case, decomposed accents (macOS), backslashes (Windows) and no-break spaces."""
    return unicodedata.normalize("NFKC", name).casefold().replace("\\", "/")
