"""Files in Prefect's home directory that contain credentials, and that only their owner reads."""

from pathlib import Path

from prefect.settings import get_current_settings

from sea_eval.pipeline.storage.atomic_io import replace_atomically


def get_private_path(file_name: str) -> Path:
    """Return the absolute path of a private file, creating its directory."""
    directory = Path(get_current_settings().home, "sea-eval").absolute()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory / file_name


def write_private_file(path: Path, text: str) -> None:
    """Atomically replace `path` with a file of mode 0600 that contains `text`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.touch(mode=0o600, exist_ok=False)
        temporary_path.write_text(text, encoding="utf-8")
