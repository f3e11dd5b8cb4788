import pytest

from sea_eval import InputError, craft_audit, run_audit
from tests.helpers.audits import read_image_files, write_audit


def write_labelled_audit(directory, convert_label, image_indices=range(12), **data):
    """Write an audit whose label file has `convert_label(true class index)` for each image."""
    write_audit(directory)
    rows = "".join(f"picture{i:04}.png,{convert_label(i % 3)}\n" for i in image_indices)
    (directory / "labels.csv").write_text(f"filename,label\n{rows}", encoding="utf-8")
    return write_audit(directory, labels=True, data=data)


def test_one_based_labels_are_accepted(tmp_path):
    audit = write_labelled_audit(tmp_path, lambda index: index + 1, label_base=1)
    assert run_audit(audit, tmp_path / "out").targets[0].clean[0].accuracy.rate == 1


def test_wrong_label_base_is_rejected_before_any_write(tmp_path):
    audit = write_labelled_audit(tmp_path, lambda index: index + 1, (0, 1, 3, 4, 6), label_base=0)
    with pytest.raises(InputError, match="set label_base = 1"):
        run_audit(audit, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_out_of_range_labels_are_rejected(tmp_path):
    audit = write_labelled_audit(tmp_path, lambda index: index + 7, label_base=0)
    with pytest.raises(InputError, match=r"data\.classes"):
        run_audit(audit, tmp_path / "out")


def test_custom_classes_are_not_passed_to_surrogates(tmp_path):
    unlabelled = craft_audit(write_audit(tmp_path), tmp_path / "unlabelled")
    classes = ["ripe", "raw", "rotten"]
    audit = write_labelled_audit(tmp_path, lambda index: 2 - index, classes=classes)
    report = run_audit(audit, tmp_path / "out")
    assert read_image_files(tmp_path / "out") == read_image_files(unlabelled)
    assert "own prediction" in report.notes[0]
