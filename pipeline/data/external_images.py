"""Matching the images that another tool crafted to the samples of an audit."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from PIL import Image

from sea_eval.errors import InputError
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.data.dataset import Sample
from sea_eval.pipeline.data.images import has_image_suffix


def find_external_images(
    directory: Path, samples: Sequence[Sample], config: DataConfig
) -> list[Path]:
    """Find the external image of each sample.

    Args:
        directory: The `images` directory of an `[[attacks]]` entry.
        samples: The samples. A file matches `Sample.name` or `Sample.file`, with any extension.
        config: The `[data]` section.

    Returns:
        One path per sample, in the order of `samples`.

    Raises:
        InputError: A sample has no match or several, or an image is not of size `config.size`.
    """
    paths_by_name = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        if has_image_suffix(path.name):
            relative_path = path.relative_to(directory)
            for name in {relative_path.as_posix(), relative_path.with_suffix("").as_posix()}:
                paths_by_name[name].append(path)
    paths = []
    for sample in samples:
        name_without_suffix = str(PurePosixPath(sample.name).with_suffix(""))
        names = (sample.name, sample.file, name_without_suffix, sample.file.removesuffix(".png"))
        matches = next((paths_by_name[name] for name in names if name in paths_by_name), [])
        if len(matches) != 1:
            raise InputError(
                f"{directory} must contain one image for {sample.name}; found {len(matches)}"
            )
        _validate_size(matches[0], config.size)
        paths.append(matches[0])
    return paths


def _validate_size(path: Path, size: int) -> None:
    try:
        with Image.open(path) as image:
            width, height = image.size
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if (width, height) != (size, size):
        raise InputError(
            f"{path} is {width}×{height}, but data.size is {size}; use equal sizes, since resizing"
            " would weaken the attack"
        )
