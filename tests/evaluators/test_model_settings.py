import pytest
from pydantic import ValidationError

from sea_eval.evaluators.model_settings import ModelSettings


def test_onnx_model_is_rejected_as_surrogate():
    with pytest.raises(ValidationError, match="cannot be a surrogate"):
        ModelSettings(model="onnx:model.onnx")
