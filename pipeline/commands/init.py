"""`sea-eval init`: writes the files for a new audit."""

from importlib.resources import files
from pathlib import Path

from sea_eval.errors import InputError
from sea_eval.evaluators.secrets import SECRETS_FILE_NAME, SECRETS_TEMPLATE


def write_starter_files(directory: Path) -> Path:
    """Write audit.toml and a private, git-ignored secrets file, without overwriting any file.

    Returns:
        The path of audit.toml.

    Raises:
        InputError: `directory` is a file, or already contains audit.toml.
    """
    audit_path, secrets_path = directory / "audit.toml", directory / SECRETS_FILE_NAME
    if audit_path.exists() or directory.is_file():
        existing_path = directory if directory.is_file() else audit_path
        raise InputError(f"{existing_path} already exists; pass another directory")
    (directory / "photos").mkdir(parents=True, exist_ok=True)
    audit_path.write_bytes(files(__package__).joinpath("starter.toml").read_bytes())
    if not secrets_path.exists():
        secrets_path.touch(mode=0o600)
        secrets_path.write_text(SECRETS_TEMPLATE, encoding="utf-8")
    secrets_path.chmod(0o600)
    with (directory / ".gitignore").open("a+b") as gitignore:
        gitignore.seek(0)
        content = gitignore.read()
        patterns = [
            line
            for line in (SECRETS_FILE_NAME.encode(), b"runs/")
            if line not in content.splitlines()
        ]
        if patterns and content and not content.endswith(b"\n"):
            gitignore.write(b"\n")
        gitignore.writelines(pattern + b"\n" for pattern in patterns)
    return audit_path
