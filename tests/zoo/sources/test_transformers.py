import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from sea_eval.errors import InputError
from sea_eval.zoo.models import check_model, load_model
from sea_eval.zoo.spec import INCEPTION_MEAN, INCEPTION_STD, ModelSpec

CONFIG = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}


def save_model(directory, model_type=transformers.ResNetForImageClassification):
    network = model_type(transformers.ResNetConfig(**CONFIG, id2label={0: "fine", 1: "scratched"}))
    network.save_pretrained(directory)
    return network.eval()


@pytest.mark.parametrize(
    "create_processor",
    [
        lambda: transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3]),
        lambda: transformers.ViTImageProcessor(size=32, do_normalize=False, do_rescale=False),
        lambda: transformers.MobileViTImageProcessor(size=32, crop_size=32),  # BGR
    ],
)
def test_preprocessing_matches_image_processor(create_processor, tmp_path):
    network, processor = save_model(tmp_path), create_processor()
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    inputs = processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"].float()
    model = load_model(f"hf:{tmp_path}")
    assert (model.size, model.classes.names) == (32, ("fine", "scratched"))
    actual = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(actual, network(inputs).logits, rtol=1e-4, atol=1e-4)


def test_missing_processor_is_rejected_and_changed_weights_are_reloaded(tmp_path):
    save_model(tmp_path)
    with pytest.raises(InputError, match="set size, mean and std"):
        load_model(f"hf:{tmp_path}")
    spec = ModelSpec(f"hf:{tmp_path}", size=32, mean=INCEPTION_MEAN, std=INCEPTION_STD)
    original_fingerprint = load_model(spec).fingerprint
    save_model(tmp_path)
    assert load_model(spec).fingerprint != original_fingerprint


def test_backbone_without_head_is_rejected(tmp_path):
    save_model(tmp_path, transformers.ResNetModel)
    with pytest.raises(InputError, match="not a trained classifier"):
        load_model(f"hf:{tmp_path}")


def test_check_model_rejects_directory_without_config(tmp_path):
    with pytest.raises(InputError, match=r"config\.json"):
        check_model(f"hf:{tmp_path}")
