import re

import pytest

from sea_eval.errors import InputError
from sea_eval.pipeline.studies.runner import prepare_study


def test_scale_notes_list_changes():
    notes = "\n".join(prepare_study("table3", "small").scale_notes)
    for change in ("size = 224, not 299", "surrogates = small, not paper20", "ResNet-50", "All"):
        assert change in notes
    assert re.search(r"VT is .*copies: 4.*limit: 48", notes)
    assert not prepare_study("table3").scale_notes


def test_misclassification_metric_requires_labels(run_tiny_study, data_section, tmp_path):
    del data_section["labels"]
    with pytest.raises(InputError, match="--labels"):
        run_tiny_study("table9")
    assert not (tmp_path / "out").exists()
