"""The series of an audit's runs over time, and each target's baseline run."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from sea_eval.errors import InputError
from sea_eval.files import hash_values
from sea_eval.pipeline.storage.atomic_io import link_file, replace_atomically, write_file
from sea_eval.pipeline.storage.manifest import Manifest
from sea_eval.pipeline.storage.run_directory import (
    BASELINES_DIRECTORY,
    DATABASE_FILE,
    MANIFEST_FILE,
    StoredRun,
    is_locked,
    read_manifest,
    write_manifest,
)

if TYPE_CHECKING:  # at runtime it imports torch, which `sea-eval history` does not need
    from sea_eval.pipeline.config.audit import Audit

BASELINE_INDEX_PATH = Path(BASELINES_DIRECTORY, "index.json")
# A timestamp. A directory with a user-supplied name is not part of the series.
_RUN_NAME_GLOB = "[0-9]" * 8 + "T*Z*"
_INDEX_JSON = TypeAdapter(dict[str, str])
_MAX_RESUME_AGE = timedelta(hours=20)  # a nightly run must never resume the previous night's


@dataclass(frozen=True)
class Series:
    """The directory `runs/<name>/`."""

    directory: Path

    def __contains__(self, run_directory: Path) -> bool:
        is_child = run_directory.resolve().parent == self.directory.resolve()
        return is_child and run_directory.match(_RUN_NAME_GLOB)

    def choose_run_directory(self) -> Path:
        """Return a path that sorts after all runs, including deleted ones kept as baselines."""
        timestamp = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        paths = [
            *self.directory.glob(f"{timestamp}*"),
            *self.directory.glob(f"{BASELINES_DIRECTORY}/{timestamp}*"),
        ]
        suffixes = (path.name.removeprefix(f"{timestamp}-") for path in paths)
        last = max((int(suffix) if suffix.isdecimal() else 1 for suffix in suffixes), default=0)
        return self.directory / (f"{timestamp}-{last + 1:02}" if last else timestamp)

    def list_runs(self) -> list[Path]:
        """Return the run directories, oldest first."""
        return sorted(
            path.parent for path in self.directory.glob(f"{_RUN_NAME_GLOB}/{MANIFEST_FILE}")
        )

    def find_interrupted_run(self) -> Path | None:
        """Return the newest run if it exited without a report and is recent enough to resume."""
        for directory in self.list_runs()[-1:]:
            manifest = read_manifest(directory)
            age = datetime.now(UTC) - datetime.fromisoformat(manifest.created)
            if age < _MAX_RESUME_AGE and not manifest.ended and not is_locked(directory):
                return directory
        return None

    def read_baseline_index(self) -> dict[str, str]:
        """Return the name of each target's baseline run, by target name.

        Raises:
            InputError: The index is corrupt, or names a baseline that is missing.
        """
        path = self.directory / BASELINE_INDEX_PATH
        with suppress(ValidationError):
            index = _INDEX_JSON.validate_json(path.read_bytes()) if path.exists() else {}
            if all((path.parent / name / DATABASE_FILE).exists() for name in index.values()):
                return index
        raise InputError(
            f"{path.parent} is corrupt; delete it, then choose the baseline again with"
            " `sea-eval accept`"
        )

    def read_baseline_manifests(self) -> list[Manifest]:
        """Return the manifests of the current baselines, newest first."""
        names = sorted(set(self.read_baseline_index().values()), reverse=True)
        manifests = (read_manifest(self.directory / BASELINES_DIRECTORY / name) for name in names)
        return sorted(manifests, key=lambda manifest: manifest.created, reverse=True)

    def set_baseline(self, run: StoredRun, target_names: list[str]) -> None:
        """Make `run` the baseline of `target_names`, as a copy that outlives the run directory."""
        name = run.directory.name
        if run.directory not in self:  # external directories may share a name and a start time
            created = datetime.fromisoformat(run.manifest.created)
            name += f"-{created:%Y%m%dT%H%M%SZ}-{hash_values(str(run.directory))[:6]}"
        destination = self.directory / BASELINES_DIRECTORY / name
        destination.mkdir(parents=True, exist_ok=True)
        with replace_atomically(destination / DATABASE_FILE) as temporary_path:
            run.database.write_copy(temporary_path)
        write_manifest(destination, read_manifest(run.directory))
        index = self.read_baseline_index() | dict.fromkeys(target_names, name)
        write_file(self.directory / BASELINE_INDEX_PATH, _INDEX_JSON.dump_json(index, indent=1))

    def attach_baselines(self, run: StoredRun) -> StoredRun:
        """Link the baselines into the run directory, so that a copy of it can be rescored.

        Returns:
            The run with each target's `baseline` set. Its manifest has been saved.
        """
        index = {
            key: name
            for key, name in self.read_baseline_index().items()
            if name != run.directory.name
        }
        targets = [
            replace(target, baseline=index.get(target.name)) for target in run.manifest.targets
        ]
        for path in {
            Path(BASELINES_DIRECTORY, target.baseline) for target in targets if target.baseline
        }:
            (run.directory / path).mkdir(parents=True, exist_ok=True)
            # Not linked, because the manifest of an earlier release may contain a credential.
            write_manifest(run.directory / path, read_manifest(self.directory / path))
            link_file(self.directory / path / DATABASE_FILE, run.directory / path / DATABASE_FILE)
        run = run.replace_targets(targets)
        run.save_manifest()
        return run


def get_series(audit: "Audit") -> Series:
    return Series(audit.runs / audit.name)
