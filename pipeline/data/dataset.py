"""Discovery and sampling of the images that a `[data]` section selects."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NoReturn

from sea_eval.errors import InputError
from sea_eval.files import hash_values
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.data.images import Pixels, UnreadableImageError, has_image_suffix, read_image
from sea_eval.pipeline.data.labels import SYNSET_PATTERN, ImageLabels, read_labels
from sea_eval.zoo.classes import ClassList

if TYPE_CHECKING:  # importing the audit schema imports torch
    from sea_eval.pipeline.config.audit import Audit

_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_RUN_DIRECTORY_FILES = {"manifest.json", "answers.sqlite"}
_UNSAFE_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 120  # within every file system's name limit, even with a temporary suffix


@dataclass(frozen=True, slots=True)
class Sample:
    """One source image.

    Attributes:
        path: The absolute path of the source file.
        name: The POSIX path relative to `data.images`, which identifies the image in reports.
        file: The name of its PNG files in the run directory.
        label: The ground truth: a zero-based index, a WordNet synset or a class name.
        target_class: The class for a targeted attack, in the same forms as `label`.
    """

    path: Path
    name: str
    file: str
    label: int | str | None = None
    target_class: int | str | None = None


@dataclass(frozen=True)
class Dataset:
    """The images of an audit.

    Attributes:
        samples: The selected images.
        found_count: The number of eligible images before `data.limit` is applied.
        missing: Names that are in the label file but not in the image directory.
        unlisted: Names that are in the image directory but not in the label file.
    """

    samples: list[Sample]
    found_count: int
    missing: list[str]
    unlisted: list[str]


def load_dataset(audit: "Audit", *exclude: Path) -> Dataset:
    """Find the images of `audit`, in processing order. No image file is opened.

    Args:
        audit: The audit. Its `runs` directory and external image directories are not searched.
        *exclude: Further directories not to search.

    Raises:
        InputError: There is no image, or the label file is invalid.
    """
    external_directories = [attack.images for attack in audit.attacks if attack.images]
    dataset = find_dataset(audit.data, audit.seed, [audit.runs, *external_directories, *exclude])
    # Ordering by hash shuffles the images: a run that stops early has an unbiased sample, and a
    # target that repeats one response is detectable.
    return replace(
        dataset, samples=sorted(dataset.samples, key=lambda sample: hash_values(sample.name))
    )


def iter_readable_images(
    audit: "Audit", samples: Sequence[Sample]
) -> Iterator[tuple[Sample, Pixels]]:
    """Yield each decodable sample with its uint8 pixels of shape (size, size, 3).

    Raises:
        InputError: No sample can be decoded.
    """
    errors = []
    for sample in samples:
        try:
            yield sample, read_image(sample.path, audit.data.size, audit.data.fit)
        except UnreadableImageError as error:
            errors.append(f"{sample.name}: {error}")
    if len(errors) == len(samples):
        raise InputError(f"data.images: no image in {audit.data.images} can be read ({errors[0]})")


def find_dataset(config: DataConfig, seed: int, exclude: Sequence[Path] = ()) -> Dataset:
    """Find the images that `config` selects, and their labels. No image file is opened.

    Args:
        config: The `[data]` section.
        seed: The seed of the sample that `config.limit` draws.
        exclude: Directories not to search.

    Returns:
        The dataset, with its samples sorted by name.

    Raises:
        InputError: There is no image, or the label file is invalid.
    """
    directory = config.images
    if not directory.is_dir():
        raise InputError(f"data.images: {directory} is not a directory; set the image directory")
    paths = {_escape_invalid_utf8(path): path for path in _iter_image_paths(directory, exclude)}
    if not (names := sorted(paths)):
        raise InputError(f"data.images: {directory} contains no images; set the image directory")
    classes = ClassList(config.classes) if config.classes else None
    labels, missing = (
        read_labels(config.labels, directory, names, config.label_base, classes)
        if config.labels
        else ({name: ImageLabels(_get_directory_label(name, classes)) for name in names}, [])
    )
    file_names = _assign_file_names(sorted(labels))
    selected = sorted(labels, key=lambda name: _hash_text(f"{seed}/{name}"))[: config.limit]
    return Dataset(
        samples=[
            Sample(directory / paths[name], name, file_names[name], *labels[name])
            for name in sorted(selected)
        ],
        found_count=len(labels),
        missing=missing,
        unlisted=[name for name in names if name not in labels],
    )


def _iter_image_paths(root: Path, exclude: Sequence[Path]) -> Iterator[str]:
    """Yield the POSIX path of each image under `root`, relative to `root`."""
    visited = {path.resolve() for path in (root, *exclude)}
    for parent, subdirectories, files in os.walk(root, onerror=_raise_walk_error, followlinks=True):
        if (directory := Path(parent)) != root:
            # Each real directory is visited once, since a symlink to a parent forms a cycle.
            if directory.resolve() in visited or _RUN_DIRECTORY_FILES.issubset(files):
                subdirectories.clear()
                continue
            visited.add(directory.resolve())
        subdirectories[:] = sorted(
            name for name in set(subdirectories) - _SYSTEM_DIRECTORIES if not name.startswith(".")
        )
        relative_directory = directory.relative_to(root)
        for name in files:
            if has_image_suffix(name) and not name.startswith("."):
                yield (relative_directory / name).as_posix()


def _raise_walk_error(error: OSError) -> NoReturn:
    raise InputError(f"data.images: cannot list {error.filename}: {error.strerror}") from error


def _escape_invalid_utf8(path: str) -> str:
    """Replace bytes that are not UTF-8 with backslash escapes, so that SQLite can store `path`."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def _get_directory_label(name: str, classes: ClassList | None) -> str | None:
    """Return the innermost parent directory of `name` that is a synset or one of `classes`."""
    for directory in reversed(name.split("/")[:-1]):
        if SYNSET_PATTERN.fullmatch(directory):
            return directory
        if classes and (matches := classes.find_matching_indices(directory)):
            return classes.names[matches[0]]
    return None


def _assign_file_names(names: Sequence[str]) -> dict[str, str]:
    """Map each image name to `<stem>.png`, appending a hash of the name where stems collide."""
    stems = {name: _sanitize_stem(name) for name in names}
    stem_counts = Counter(map(_normalize_stem, stems.values()))
    file_names = {}
    for name, stem in stems.items():
        if stem_counts[_normalize_stem(stem)] > 1:
            while _normalize_stem(stem) in stem_counts:
                stem += f"-{_hash_text(name)[:8]}"
            stem_counts[_normalize_stem(stem)] = 1
        file_names[name] = f"{stem}.png"
    return file_names


def _sanitize_stem(name: str) -> str:
    stem = _UNSAFE_CHARACTERS.sub("_", PurePosixPath(name).stem)
    stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"_{stem}" if _WINDOWS_DEVICE_NAME.match(stem) else stem


def _normalize_stem(stem: str) -> str:
    """Return a key that is equal for stems that a case-insensitive file system treats as equal."""
    return unicodedata.normalize("NFD", stem.upper().casefold())


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
