"""Opening a run directory: its manifest, its database and its lock."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from sea_eval.errors import InputError
from sea_eval.pipeline.config.arm_names import CLEAN, REPEAT
from sea_eval.pipeline.storage.atomic_io import write_file
from sea_eval.pipeline.storage.database import RunDatabase
from sea_eval.pipeline.storage.manifest import RUN_FORMAT, Manifest, TargetRecord

MANIFEST_FILE = "manifest.json"
DATABASE_FILE = "answers.sqlite"
BASELINES_DIRECTORY = "baselines"
LOCK_FILE = ".lock"
REPORT_FILES = ("report.json", "report.html", "results.csv", "answers.csv", "summary.md")

_MANIFEST_JSON = TypeAdapter(Manifest)


class RunMismatchError(InputError):
    """The output directory contains a run that this audit cannot resume."""


@dataclass(frozen=True)
class StoredRun:
    """An open run directory."""

    directory: Path
    manifest: Manifest
    database: RunDatabase

    def get_image_path(self, arm: str, file_name: str) -> Path:
        """Return the path of an image's PNG file in `arm`. The repeat arm uses the clean file."""
        return self.directory.joinpath("images", CLEAN if arm == REPEAT else arm, file_name)

    def is_complete(self, target: TargetRecord) -> bool:
        """Return whether `target` has a final response for each readable image, arm and prompt."""
        queries_per_image = len(self.manifest.get_queried_arms(target)) * len(target.prompts)
        return self.database.count_final_responses(target.name) == (
            self.database.count_readable_images() * queries_per_image
        )

    def replace_targets(self, targets: Iterable[TargetRecord]) -> "StoredRun":
        """Return a run on the same database whose manifest has `targets`. Nothing is saved."""
        return replace(self, manifest=replace(self.manifest, targets=list(targets)))

    def save_manifest(self) -> None:
        write_manifest(self.directory, self.manifest)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_file(directory / MANIFEST_FILE, _MANIFEST_JSON.dump_json(manifest, indent=1))


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of the run in `directory`.

    Raises:
        InputError: The manifest is missing or corrupt, or has a newer run format.
    """
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no {MANIFEST_FILE}")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= RUN_FORMAT:
            return _MANIFEST_JSON.validate_python(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by sea-eval") from error
    raise InputError(
        f"{directory} has run format {content['format']}, and this version reads up to"
        f" {RUN_FORMAT}; upgrade sea-eval"
    )


def read_previous_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of the run in `directory`, or None if a new run can start there.

    Raises:
        InputError: `directory` is a file, is below a file, or contains unrelated files.
    """
    if (directory / MANIFEST_FILE).exists():
        return read_manifest(directory)
    ignored_names = {LOCK_FILE, f".{MANIFEST_FILE}.partial", ".DS_Store"}
    if file := next((path for path in (directory, *directory.parents) if path.is_file()), None):
        raise InputError(f"cannot create {directory}: {file} is a file; set --out to a directory")
    if directory.exists() and {path.name for path in directory.iterdir()} - ignored_names:
        raise InputError(f"{directory} contains other files; set --out to a new or empty directory")
    return None


def lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Acquire the lock of `directory`, and return a context manager that releases it.

    Raises:
        InputError: Another command holds the lock.
    """
    try:
        return FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{directory} is locked by another sea-eval command; wait for it to exit"
        ) from None


def is_locked(directory: Path) -> bool:
    with suppress(InputError), lock_directory(directory):
        return False
    return True


def open_writable_run(directory: Path, manifest: Manifest) -> AbstractContextManager[StoredRun]:
    """Save `manifest` and open the run for writing. The caller must hold the directory's lock."""
    write_manifest(directory, manifest)  # first, because it marks the directory as a run
    return _open_run(directory, manifest, writable=True)


def open_stored_run(directory: Path) -> AbstractContextManager[StoredRun]:
    """Open the run in `directory` read-only.

    Raises:
        InputError: `directory` has no valid manifest.
        OSError: The database is missing or corrupt.
    """
    return _open_run(directory, read_manifest(directory), writable=False)


@contextmanager
def _open_run(directory: Path, manifest: Manifest, *, writable: bool) -> Iterator[StoredRun]:
    with closing(RunDatabase(directory / DATABASE_FILE, writable=writable)) as database:
        yield StoredRun(directory, manifest, database)


def count_sent_queries(directory: Path, target_name: str) -> int:
    """Count the queries that the run in `directory` has sent to a hosted target.

    Raises:
        InputError: The database is corrupt, or was emptied or deleted, so the count is unknown.
    """
    path = directory / DATABASE_FILE
    # Checked first, because a starting run creates its tables, then images, and then sends queries.
    has_images, problem = (directory / "images").exists(), ""
    try:
        if path.exists():
            with closing(RunDatabase(path, writable=False)) as database:
                if database.has_schema():
                    return database.count_sent_queries(target_name)
    except OSError as error:
        problem = str(error)
    if problem or has_images:
        raise InputError(
            f"{problem or f'{path} is empty or missing'}, so the number of queries sent to"
            f" {target_name!r} is unknown; restore the file, or remove {directory} and subtract its"
            " queries from the target's limits"
        )
    return 0
