from io import BytesIO

import pytest
from PIL import Image
from skimage import data

from sea_eval.errors import InputError
from sea_eval.evaluators.secrets import Secrets
from tests.helpers.dispatching import create_adapter

TARGET_CONFIG = {
    "name": "smol",
    "kind": "local-vlm",
    "model": "hf:HuggingFaceTB/SmolVLM-256M-Instruct",
}


@pytest.mark.slow
def test_smolvlm_labels_cat_deterministically():
    overrides = {"processor": {"do_image_splitting": False}, "max_tokens": 8, "device": "cpu"}
    adapter = create_adapter(TARGET_CONFIG | overrides)
    adapter.connect(Secrets())
    buffer = BytesIO()
    Image.fromarray(data.chelsea()).resize((224, 224)).save(buffer, "PNG")
    first, second = adapter.ask([buffer.getvalue()] * 2, adapter.prompts[0])
    adapter.close()
    assert "cat" in first.text.lower()
    assert first == second


@pytest.mark.slow
def test_directory_without_model_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot load"):
        create_adapter(TARGET_CONFIG | {"model": str(tmp_path)}).connect(Secrets())
