import os
import sys
import unicodedata
from pathlib import Path

import pytest

from sea_eval.errors import InputError
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.data.dataset import find_dataset

SHARED_DATA = Path(__file__).parents[4] / "shared/data"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def scan_directory(directory, seed=0, exclude=(), **overrides):
    return find_dataset(DataConfig(images=directory, **overrides), seed, exclude)


def get_names(dataset):
    return [sample.name for sample in dataset.samples]


def test_find_dataset_skips_hidden_excluded_and_non_image_files(tmp_path):
    expected = ["A.JPEG", "raw.CR2", "x/y/照片.heic"]
    create_files(
        tmp_path, *expected, "notes.txt", ".DS_Store", "._A.JPEG", "Thumbs.db", ".git/a.png"
    )
    create_files(tmp_path, "__MACOSX/x/a.jpg", "out/a.png")
    create_files(tmp_path / "runs/1", "manifest.json", "answers.sqlite", "images/clean/a.png")
    dataset = scan_directory(tmp_path, exclude=[tmp_path / "out"])
    assert get_names(dataset) == expected
    assert all(sample.path.is_file() for sample in dataset.samples)


def test_find_dataset_accepts_image_directory_inside_run_directory(tmp_path):
    create_files(tmp_path, "manifest.json", "answers.sqlite", "images/clean/a.png")
    assert get_names(scan_directory(tmp_path / "images/clean", exclude=[tmp_path])) == ["a.png"]


def test_find_dataset_follows_each_symlink_once(tmp_path):
    create_files(tmp_path, "photos/a.png", "elsewhere/b.png")
    (tmp_path / "photos/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/broken.png").symlink_to(tmp_path / "gone.png")
    assert get_names(scan_directory(tmp_path / "photos")) == ["a.png", "broken.png", "more/b.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject these names")
def test_sample_file_names_are_portable_and_unique(tmp_path):
    colliding = ["a.jpg", "a.png", "x/a.jpg", "A.png", "q?.png", "q*.png", "é.png", "e\u0301.png"]
    non_portable = [
        "长" * 80 + "1.png",
        "长" * 80 + "2.png",
        "con.png",
        os.fsdecode(b"caf\xe9.png"),
    ]
    create_files(tmp_path, *colliding, *non_portable, "x/dog.v2.JPG")
    create_files(
        tmp_path, scan_directory(tmp_path).samples[0].file
    )  # collides with a disambiguated name
    samples = scan_directory(tmp_path).samples
    files = {sample.name: sample.file for sample in samples}
    assert len({unicodedata.normalize("NFC", file).lower() for file in files.values()}) == 14
    assert files["x/dog.v2.JPG"] == "dog.v2.png"
    assert files["x/a.jpg"].startswith("a-")
    assert files["con.png"] != "con.png"
    assert "caf\\xe9.png" in files
    for sample in samples:
        assert sample.path.exists()
        assert len(sample.file.encode()) < 200
        assert not set(sample.file) & set("/\\?*")


def test_limit_draws_stable_seeded_sample(tmp_path):
    create_files(tmp_path, *(f"{number}.png" for number in range(100)))
    first = scan_directory(tmp_path, limit=10)
    assert (first.found_count, len(first.samples)) == (100, 10)
    assert get_names(first) == sorted(get_names(first))
    assert get_names(scan_directory(tmp_path, limit=10, seed=1)) != get_names(first)
    assert set(get_names(first)) < set(get_names(scan_directory(tmp_path, limit=20)))
    create_files(tmp_path, "00.png")
    assert set(get_names(scan_directory(tmp_path, limit=10))) <= {*get_names(first), "00.png"}


def test_directory_name_is_label_only_if_synset_or_listed_class(tmp_path):
    create_files(tmp_path, "Dog/a.png", "holiday/b.png", "n01443537/images/c.png")
    assert [sample.label for sample in scan_directory(tmp_path).samples] == [
        None,
        None,
        "n01443537",
    ]
    labelled = scan_directory(tmp_path, classes=["cat", "dog"])
    assert [sample.label for sample in labelled.samples] == ["dog", None, "n01443537"]


def test_label_file_selects_images(tmp_path):
    create_files(tmp_path, "images/a.png", "images/extra.png")
    rows = "filename,label,targeted_label\na.png,1,0\ngone.png,0,1\n"
    (tmp_path / "labels.csv").write_text(rows, encoding="utf-8")
    (tmp_path / "classes.txt").write_text("cat\r\n dog \r\n\r\n", encoding="utf-16")
    for images, prefix in (("images", ""), (".", "images/")):
        section = {"images": images, "labels": "labels.csv", "classes": "classes.txt"}
        dataset = find_dataset(
            DataConfig.model_validate(section, context={"directory": tmp_path}), 0
        )
        (sample,) = dataset.samples
        assert (sample.name, sample.label, sample.target_class) == (f"{prefix}a.png", "dog", "cat")
        assert (dataset.found_count, dataset.missing) == (1, ["gone.png"])
        assert dataset.unlisted == [f"{prefix}extra.png"]


def test_find_dataset_rejects_empty_or_missing_directory(tmp_path):
    create_files(tmp_path, "notes.txt")
    with pytest.raises(InputError, match="contains no images"):
        scan_directory(tmp_path)
    with pytest.raises(InputError, match="is not a directory"):
        scan_directory(tmp_path / "photos")


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the shared samples")
def test_nips_and_imagenet_label_layouts_agree():
    images = SHARED_DATA / "nips2017/images"
    nips = scan_directory(images, labels=SHARED_DATA / "nips2017/images.csv")
    subset = scan_directory(
        images, labels=SHARED_DATA / "labels/val_rs_one_based.csv", label_base=1
    )
    labels = {sample.name: sample.label for sample in nips.samples}
    assert (nips.found_count, subset.found_count, labels["0c7ac4a8c9dfa802.png"]) == (300, 40, 305)
    assert all(sample.label == labels[sample.name] for sample in subset.samples)
