from contextlib import closing

import pytest

from sea_eval.evaluators.answers import Answer, Query, Status
from sea_eval.pipeline.storage.database import ArmSummary, ImageRow, ImageVariantRow, RunDatabase


@pytest.fixture
def database(tmp_path):
    with closing(RunDatabase(tmp_path / "answers.sqlite", writable=True)) as database:
        database.add_images(
            [
                ImageRow(0, "a.jpg", "a.png", "hash 2", "cat"),
                ImageRow(1, "b.jpg", "b.png", "hash 1", "cat"),
                ImageRow(2, "c.jpg", "c.png", "hash 1"),
                ImageRow(3, "d.jpg", "d.png", "hash 2", "dog", "truncated"),
            ]
        )
        database.save_variants(
            [
                ImageVariantRow(0, "sea", "key 0", "file 0", 16, None, 1.0, 500.0),
                ImageVariantRow(1, "sea", "key 1", "file 1", 8, None, 2.0, 700.0, True),
                ImageVariantRow(2, "sea", "key 2", "file 2", 0, None, 4.0, 600.0),
            ]
        )
        yield database


def test_image_queries_separate_unreadable_images(database):
    assert (database.count_images(), database.count_readable_images()) == (4, 3)
    assert database.count_duplicate_images() == 1
    assert database.get_unreadable_images() == {"d.jpg": "truncated"}
    assert database.get_labels() == ["cat", "dog"]


def test_get_arm_summary_excludes_reused_time(database):
    assert database.get_arm_summary("sea") == ArmSummary(3, 1, 1, 5.0, 7.0, 700.0, 16)
    assert database.get_arm_summary("empty") == ArmSummary(0, 0, 0, 0, 0, 0, None)


def test_sample_changed_images_orders_by_content_hash(database):
    assert database.sample_changed_images("sea", 5) == [(1, "b.png"), (0, "a.png")]


def test_response_counts_separate_retryable_failures(database):
    responses = [Answer(text="cat"), Answer(Status.UNREACHED)]
    database.save_responses("shop", [(Query(i, "sea", b"", None), responses[i]) for i in range(2)])
    assert (database.count_responses("shop"), database.count_final_responses("shop")) == (2, 1)
    assert database.get_retryable_image_ids("shop") == {1}


@pytest.mark.parametrize(("sha256", "expected_count"), [("file 0", 1), ("other file", 0)])
def test_replacing_variant_supersedes_responses_only_if_file_changed(
    database, sha256, expected_count
):
    database.save_responses("shop", [(Query(0, "sea", b"", None), Answer(text="cat"))])
    database.save_variants([ImageVariantRow(0, "sea", "key 0", sha256)])
    assert database.count_responses("shop") == expected_count


def test_error_names_file_of_failing_database(tmp_path):
    (tmp_path / "other.sqlite").write_bytes(b"junk" * 1000)
    with (
        closing(RunDatabase(tmp_path / "other.sqlite", writable=False)) as damaged,
        pytest.raises(OSError, match=r"other\.sqlite: file is not a database"),
    ):
        damaged.count_images()
