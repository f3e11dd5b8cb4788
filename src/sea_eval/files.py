"""Reading the user's paths and text files, and hashing files and values."""

import hashlib
import json
import os
from pathlib import Path

import chardet

from sea_eval.errors import InputError

# With more candidates, the detector misreads files that have few non-ASCII characters.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "gb18030"]
MAX_TEXT_FILE_BYTES = 100_000_000  # ImageNet's 1.3 million training rows take about half of this


def expand_user_path(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave `~photos` as it is and do not raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Read a user's text file in UTF-8, UTF-16 with a byte-order mark, Windows-1252 or GB18030.

    Raises:
        InputError: The file is unreadable, too large, or not text in one of these encodings.
    """
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise InputError(
                f"{path} is larger than the limit of {MAX_TEXT_FILE_BYTES // 10**6} MB"
            )
        data = path.read_bytes()
        # By default only 200 kB are examined, and the first non-ASCII byte may come later.
        detected = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_TEXT_FILE_BYTES)
        # Binary data has no encoding, and the codec "undefined" always raises UnicodeError.
        return data.decode(detected["encoding"] or "undefined")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in a supported encoding; save it as UTF-8") from error


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file in hexadecimal, or the empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def hash_values(*values: object) -> str:
    """Return the SHA-256 of JSON-serializable values. Stored cache keys depend on this encoding."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
