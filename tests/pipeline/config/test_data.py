import pytest
from pydantic import ValidationError

from sea_eval.pipeline.config.data import DataConfig


@pytest.mark.parametrize(
    "overrides",
    [
        {"limit": 0},
        {"limit": True},
        {"size": 100_000},
        {"fit": "pad"},
        {"label_base": 1},
        {"labels": "a.csv", "label_base": 2},
        {"classes": "absent.txt"},
        {"classes": ["cat", " "]},
    ],
)
def test_data_config_rejects_invalid_values(overrides):
    with pytest.raises(ValidationError, match=list(overrides)[-1]):
        DataConfig(images="photos", **overrides)
