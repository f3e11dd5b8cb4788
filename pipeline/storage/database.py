"""A run's SQLite database: source images, their variants per arm, and all raw responses."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from sea_eval.evaluators.answers import Answer, Label, Query, Status

SCHEMA = """
CREATE TABLE IF NOT EXISTS images (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, file TEXT NOT NULL, sha256 TEXT NOT NULL,
    label TEXT, problem TEXT);
CREATE TABLE IF NOT EXISTS pictures (
    image INTEGER, arm TEXT, origin TEXT NOT NULL, sha256 TEXT NOT NULL,
    distance INTEGER NOT NULL, goal TEXT, seconds REAL NOT NULL, peak_memory_mb REAL NOT NULL,
    reused INTEGER NOT NULL, PRIMARY KEY (image, arm)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS pictures_by_origin ON pictures (origin);
CREATE TABLE IF NOT EXISTS answers (
    target TEXT, image INTEGER, prompt TEXT, arm TEXT, status TEXT NOT NULL,
    labels TEXT NOT NULL, text TEXT NOT NULL, detail TEXT NOT NULL, time REAL NOT NULL,
    PRIMARY KEY (target, image, prompt, arm)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS superseded AS SELECT * FROM answers WHERE 0;
CREATE TABLE IF NOT EXISTS spending (target TEXT PRIMARY KEY, sent INTEGER NOT NULL);
"""


class ImageRow(NamedTuple):
    """A source image: one row of the table `images`."""

    id: int
    name: str  # path relative to `data.images`
    file: str  # file name under images/<arm>/
    sha256: str  # of the source file
    label: str | None = None
    problem: str | None = None  # the decoding error of an unreadable image


class ImageVariantRow(NamedTuple):
    """An image's PNG file in one arm: one row of the table `pictures`."""

    image_id: int
    arm: str
    cache_key: str  # hash of all inputs that determine the pixels; column `origin`
    sha256: str  # of the PNG file
    distance: int = 0  # L-infinity distance from the clean image, in 8-bit levels
    target_class: str | None = None  # of a targeted attack; column `goal`
    seconds: float = 0
    peak_memory_mb: float = 0
    reused: bool = False


class ArmSummary(NamedTuple):
    """Aggregates over an arm's variants, named like the fields of `AttackReport`."""

    images: int
    reused: int
    unchanged: int
    seconds: float  # excludes reused variants
    total_seconds: float
    peak_memory_mb: float
    measured_epsilon: int | None  # None if the arm has no variants


class RunDatabase:
    """One connection to `answers.sqlite`, shared by the coordinator's threads.

    Args:
        path: The database file.
        writable: Whether to allow writes and to create the file and its tables if missing.

    Raises:
        OSError: From any method, if the file is corrupt or cannot be written.
    """

    def __init__(self, path: Path, *, writable: bool) -> None:
        self._lock, self._path, self._writable = threading.RLock(), path, writable
        uri = f"{path.resolve().as_uri()}?mode={'rwc' if writable else 'ro'}"
        with self._access_file():
            self._connection = sqlite3.connect(uri, uri=True, check_same_thread=False, timeout=30)
            if writable:
                script = f"PRAGMA journal_mode = WAL; BEGIN; {SCHEMA} COMMIT;"
                self._connection.executescript(script)

    def close(self) -> None:
        """Close the connection, leaving a single file that is readable on a read-only disk."""
        # The checkpoint fails while a reader has the file open; the write-ahead log stays valid.
        with self._access_file(), closing(self._connection), suppress(sqlite3.OperationalError):
            if self._writable:
                self._connection.execute("PRAGMA journal_mode = DELETE")

    def write_copy(self, path: Path) -> None:
        """Write a consistent snapshot of the database to `path`, which must not exist."""
        self._fetch_rows("VACUUM INTO ?", str(path))

    def has_schema(self) -> bool:
        """Return False if the process was killed before it had created the tables."""
        return bool(self._fetch_rows("SELECT 1 FROM sqlite_schema"))

    def add_images(self, images: Iterable[ImageRow]) -> None:
        """Insert `images`, keeping the rows of a previous attempt."""
        self._write_rows("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?)", images)

    def set_decoding_error(self, image_id: int, problem: str | None) -> None:
        """Record an image's decoding error, or clear it with None."""
        self._write_rows("UPDATE images SET problem = ? WHERE id = ?", [(problem, image_id)])

    def get_images(self, image_ids: range) -> list[ImageRow]:
        """Return the source images in `image_ids`, ordered by ID."""
        return [
            ImageRow(*row)
            for row in self._fetch_rows(
                "SELECT * FROM images WHERE id >= ? AND id < ? ORDER BY id",
                *(image_ids.start, image_ids.stop),
            )
        ]

    def iter_shards(self, size: int = 256) -> Iterator[range]:
        """Partition all image IDs into consecutive ranges of at most `size`."""
        count = self.count_images()
        return (range(start, min(start + size, count)) for start in range(0, count, size))

    def count_images(self) -> int:
        return self._fetch_count("SELECT count(*) FROM images")

    def count_readable_images(self) -> int:
        return self._fetch_count("SELECT count(*) FROM images WHERE problem IS NULL")

    def count_duplicate_images(self) -> int:
        """Count the readable images whose file content equals that of an earlier image."""
        return self._fetch_count(
            "SELECT count(*) - count(DISTINCT sha256) FROM images WHERE problem IS NULL"
        )

    def get_unreadable_images(self) -> dict[str, str]:
        """Return the decoding error of each unreadable image, by image name."""
        return dict(self._fetch_rows("SELECT name, problem FROM images WHERE problem IS NOT NULL"))

    def get_labels(self) -> list[str]:
        """Return the distinct ground-truth labels."""
        return [
            label
            for (label,) in self._fetch_rows(
                "SELECT DISTINCT label FROM images WHERE label IS NOT NULL"
            )
        ]

    def save_variants(self, variants: Iterable[ImageVariantRow]) -> None:
        """Insert or replace `variants`, superseding the responses to any file that changed."""
        with self._access_file(), self._connection as connection:
            for variant in variants:
                if self._fetch_variants(
                    "image = ? AND arm = ? AND sha256 != ?",
                    *(variant.image_id, variant.arm, variant.sha256),
                ):
                    self._supersede_responses(
                        "image = ? AND ? IN (arm, 'clean')", variant.image_id, variant.arm
                    )
                connection.execute(f"REPLACE INTO pictures VALUES ({', '.join('?' * 9)})", variant)

    def get_variants(self, image_ids: range) -> dict[tuple[int, str], ImageVariantRow]:
        """Return the variants of the images in `image_ids`, by image ID and arm."""
        variants = self._fetch_variants("image >= ? AND image < ?", image_ids.start, image_ids.stop)
        return {(variant.image_id, variant.arm): variant for variant in variants}

    def find_variant(self, cache_key: str) -> tuple[ImageVariantRow, str] | None:
        """Return a variant with `cache_key` and its file name, or None."""
        rows = self._fetch_rows(
            "SELECT pictures.*, file FROM pictures JOIN images ON id = image"
            " WHERE origin = ? LIMIT 1",
            cache_key,
        )
        return (ImageVariantRow(*rows[0][:-1]), rows[0][-1]) if rows else None

    def get_arm_variants(self, arm: str) -> list[ImageVariantRow]:
        return self._fetch_variants("arm = ?", arm)

    def get_arm_summary(self, arm: str) -> ArmSummary:
        return ArmSummary._make(
            *self._fetch_rows(
                "SELECT count(*), ifnull(sum(reused), 0), ifnull(sum(distance = 0), 0),"
                " total(seconds * (NOT reused)), total(seconds), ifnull(max(peak_memory_mb), 0),"
                " max(distance) FROM pictures WHERE arm = ?",
                arm,
            )
        )

    def sample_changed_images(self, arm: str, limit: int) -> list[tuple[int, str]]:
        """Return the IDs and file names of up to `limit` images that `arm` changed.

        The sample is ordered by content hash, so it is deterministic and unbiased.
        """
        return self._fetch_rows(
            "SELECT id, file FROM pictures JOIN images ON id = image"
            " WHERE arm = ? AND distance > 0 ORDER BY images.sha256 LIMIT ?",
            *(arm, limit),
        )

    def save_responses(self, target: str, responses: Sequence[tuple[Query, Answer]]) -> None:
        """Insert or replace the `responses` of `target` in one transaction."""
        rows = [
            (
                *(target, query.image_id, query.prompt.name if query.prompt else "", query.arm),
                answer.status.value,
                json.dumps([astuple(label) for label in answer.labels]),
                answer.text,
                answer.detail,
                time.time(),
            )
            for query, answer in responses
        ]
        self._write_rows(f"REPLACE INTO answers VALUES ({', '.join('?' * 9)})", rows)

    def get_responses(self, target: str, image_ids: range) -> dict[tuple[int, str, str], Answer]:
        """Return the responses of `target` for `image_ids`, by image ID, prompt name and arm."""
        return {
            (image_id, prompt, arm): Answer(
                Status(status), tuple(Label(*label) for label in json.loads(labels)), text, detail
            )
            for image_id, prompt, arm, status, labels, text, detail in self._fetch_rows(
                "SELECT image, prompt, arm, status, labels, text, detail FROM answers"
                " WHERE target = ? AND image >= ? AND image < ?",
                *(target, image_ids.start, image_ids.stop),
            )
        }

    def count_responses(self, target: str) -> int:
        """Count the stored responses of `target`, including retryable failures."""
        return self._fetch_count("SELECT count(*) FROM answers WHERE target = ?", target)

    def count_final_responses(self, target: str) -> int:
        """Count the responses of `target` that a resumed run does not request again."""
        return self._fetch_count(
            "SELECT count(*) FROM answers WHERE target = ? AND status != 'unreached'", target
        )

    def get_retryable_image_ids(self, target: str) -> set[int]:
        """Return the IDs of the images with a query to `target` that exhausted its retries."""
        return {
            image_id
            for (image_id,) in self._fetch_rows(
                "SELECT image FROM answers WHERE target = ? AND status = 'unreached'", target
            )
        }

    def supersede_incomplete_responses(self, target: str, arm_count: int, before: float) -> None:
        """Supersede stale responses for images that were queried in only some arms.

        Args:
            target: The target's name.
            arm_count: The number of arms of a completely queried image.
            before: Unix time. An image is stale if its first response is older than this.
        """
        with self._access_file(), self._connection:
            self._supersede_responses(
                "target = ?1 AND (image, prompt) IN (SELECT image, prompt FROM answers"
                " WHERE target = ?1 AND status != 'unreached' GROUP BY image, prompt"
                " HAVING count(*) < ?2 AND min(time) < ?3)",
                *(target, arm_count, before),
            )

    def reserve_queries(self, target: str, query_count: int, query_limit: int) -> bool:
        """Count `query_count` queries as sent. Return False instead if over `query_limit`."""
        with self._access_file(), self._connection as connection:
            total = self.count_sent_queries(target) + query_count
            if total <= query_limit:
                connection.execute("REPLACE INTO spending VALUES (?, ?)", (target, total))
            return total <= query_limit

    def count_sent_queries(self, target: str) -> int:
        """Count the queries sent to `target` by all attempts of this run, including retries."""
        return self._fetch_count("SELECT total(sent) FROM spending WHERE target = ?", target)

    @contextmanager
    def _access_file(self) -> Iterator[None]:
        """Hold the lock, and name this file in errors, since several databases may be open."""
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            raise OSError(f"{self._path}: {error}") from error

    def _fetch_rows(self, sql: str, *parameters: Any) -> list[Any]:
        with self._access_file():
            return self._connection.execute(sql, parameters).fetchall()

    def _fetch_count(self, sql: str, *parameters: Any) -> int:
        return int(self._fetch_rows(sql, *parameters)[0][0])

    def _fetch_variants(self, condition: str, *parameters: Any) -> list[ImageVariantRow]:
        return [
            ImageVariantRow(*row)
            for row in self._fetch_rows(f"SELECT * FROM pictures WHERE {condition}", *parameters)
        ]

    def _write_rows(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._access_file(), self._connection:
            self._connection.executemany(sql, rows)

    def _supersede_responses(self, condition: str, *parameters: Any) -> None:
        """Move the responses that match `condition` to the table `superseded`."""
        for statement in ("INSERT INTO superseded SELECT *", "DELETE"):
            self._connection.execute(f"{statement} FROM answers WHERE {condition}", parameters)
