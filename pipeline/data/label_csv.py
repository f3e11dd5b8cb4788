"""Parsing a delimited label file into rows of raw text: image, label and target class."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from sea_eval.errors import InputError
from sea_eval.files import read_text
from sea_eval.pipeline.data.images import has_image_suffix

_DELIMITERS = ",;\t| "
_MAX_HEADER_SEARCH_ROWS = 30  # non-empty rows
_TOTAL_ROW_PATTERN = re.compile(r"((grand )?totals?|sum|合计|总计):?", re.IGNORECASE)

# Normalized column names, in order of precedence.
_IMAGE_COLUMNS = (
    *("filepath", "imagepath", "imgpath", "filename", "path", "imagefilename", "imagefile"),
    *("imagename", "imgname", "file", "image", "img", "photo", "picture", "imageid", "imgid"),
    *("文件名", "图片", "id", "name"),
)
_LABEL_COLUMNS = (
    *("truelabel", "trueclass", "groundtruth", "label", "labels", "labelname", "classname"),
    *("class", "synset", "wnid", "category", "labelid", "classid", "classindex", "categoryid"),
    *("predictionstring", "标签", "类别"),
)
_TARGET_COLUMNS = ("targetclass", "targetedlabel", "targetlabel", "target")

# The label base of published layouts, which their columns identify.
_LABEL_BASE_BY_COLUMNS = {("imageid", "truelabel"): 1, ("filename", "label", "targetedlabel"): 0}

_Record = tuple[int, list[str]]  # line number and cells


@dataclass(frozen=True, slots=True)
class LabelRow:
    """The raw cells of one row, and the one-based number of its first line."""

    line: int
    image: str
    label: str = ""
    target_class: str = ""


@dataclass(frozen=True)
class LabelCsv:
    """A parsed label file. `label_base` is None unless the file has a known layout."""

    rows: list[LabelRow]
    label_base: int | None


class LabelFileError(InputError):
    """An invalid line in a label file. The arguments are the path, line number and message."""

    def __str__(self) -> str:
        return "{}, line {}: {}".format(*self.args)


def read_label_csv(path: Path) -> LabelCsv:
    """Parse a label file, detecting its encoding, delimiter and header.

    Raises:
        InputError: The file is not delimited text, or its columns are ambiguous.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".json", ".parquet"):
        raise InputError(f"{path} is not a CSV file; save it as CSV")
    text = read_text(path)
    try:
        label_csv = _parse_with_header(path, text) or _parse_without_header(path, text)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}); save it as CSV") from error
    rows = [row for row in label_csv.rows if not _TOTAL_ROW_PATTERN.fullmatch(row.image)]
    return LabelCsv(rows, label_csv.label_base)


def _iter_records(text: str, delimiter: str) -> Iterator[_Record]:
    """Yield the records that are neither empty nor comments."""
    reader = csv.reader(StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        cells = [_clean_cell(cell) for cell in row]
        if any(cells) and (any(cells[1:]) or not cells[0].startswith(("#", "```"))):
            yield line, cells
        line = reader.line_num + 1


def _clean_cell(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b\x1a").strip()
    # Exporters write ="0123" to prevent a spreadsheet from converting an ID to a number.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _parse_with_header(path: Path, text: str) -> LabelCsv | None:
    """Parse `text` from its header row onward, or return None if it has no known header."""
    for delimiter in _DELIMITERS:
        records = _iter_records(text, delimiter)
        for header in islice(records, _MAX_HEADER_SEARCH_ROWS):
            names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header[1]]
            known_names = {*names} & {*_IMAGE_COLUMNS, *_LABEL_COLUMNS, *_TARGET_COLUMNS}
            if delimiter == " " and known_names != {*names} - {""}:
                continue  # a title, such as "Image labels for March"
            if known_names & {*_IMAGE_COLUMNS} and known_names - {*_IMAGE_COLUMNS}:
                return _parse_columns(path, header, names, records)
    return None


def _parse_columns(
    path: Path, header: _Record, names: list[str], records: Iterator[_Record]
) -> LabelCsv:
    """Parse the `records` after `header`, whose normalized column names are `names`."""
    columns = [
        next((name for name in candidates if name in names), None)
        for candidates in (_IMAGE_COLUMNS, _LABEL_COLUMNS, _TARGET_COLUMNS)
    ]
    for name in filter(None, columns):
        if names.count(name) > 1:
            raise LabelFileError(path, header[0], f"two columns are named {name!r}; remove one")
    if columns[1:] == [None, "target"]:
        raise LabelFileError(
            path, header[0], "the column `target` is ambiguous; rename it `label` or `target_label`"
        )
    rows = []
    for line, cells in records:
        if cells == header[1]:
            continue  # concatenated files repeat the header
        cells_by_name: dict[str | None, str] = dict(zip(names, cells, strict=False))
        image, label, target_class = (cells_by_name.get(name, "") for name in columns)
        if any(cells[len(names) :]) or "\n" in image + label + target_class:
            raise LabelFileError(
                path, line, "the cells do not match the header's columns; check commas and quotes"
            )
        if columns[1] == "predictionstring":
            label = label.partition(" ")[0]  # bounding boxes follow the synset
        if image:
            rows.append(LabelRow(line, image, label, target_class))
        elif label:
            raise LabelFileError(path, line, f"the label {label!r} has no image; add the file name")
    bases = (base for layout, base in _LABEL_BASE_BY_COLUMNS.items() if {*layout} <= {*columns})
    return LabelCsv(rows, next(bases, None))


def _parse_without_header(path: Path, text: str) -> LabelCsv:
    """Parse two columns, the image and its label, as in ImageNet's val.txt."""
    sample = [line for line in text[:10_000].splitlines() if line.strip()]
    delimiter = next(
        (char for char in "\t;,|" if sum(char in line for line in sample) > len(sample) / 2), None
    )
    records = [
        (line, list(filter(None, cells)) if delimiter else _split_at_space(" ".join(cells)))
        for line, cells in _iter_records(text, delimiter or "\t")
    ]
    # Records before the first file name are a title, or a header with unknown column names.
    leading_records = enumerate(records[: _MAX_HEADER_SEARCH_ROWS + 1])
    start = next((index for index, (_, cells) in leading_records if has_image_suffix(cells[0])), 0)
    for line, cells in records[start:]:
        if len(cells) > 2:
            raise LabelFileError(
                path,
                line,
                f"cannot infer which of {len(cells)} columns contain the image and its label;"
                " add a header with `filename` and `label`",
            )
    rows = [LabelRow(line, *cells) for line, cells in records[start:]]
    return LabelCsv(rows, 0 if start == 0 and delimiter in (None, "\t") else None)


def _split_at_space(line: str) -> list[str]:
    """Split after the image extension, since file names and class names may contain spaces."""
    line = line.strip()
    for space in re.finditer(r"\s+|$", line):
        if has_image_suffix(line[: space.start()]):
            return [line[: space.start()], line[space.end() :]]
    return line.split(maxsplit=1)
