"""File writes that leave a consistent state if the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.unlink(missing_ok=True)
    yield temporary_path
    with temporary_path.open("ab") as file:
        os.fsync(file.fileno())
    temporary_path.replace(path)


def write_file(path: Path, content: bytes) -> None:
    """Atomically replace `path` with `content`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def link_file(source: Path, destination: Path) -> None:
    """Replace `destination` with a hard link to `source`, or else with a copy."""
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
