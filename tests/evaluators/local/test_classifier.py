import threading
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError
from skimage import data
from torchvision import transforms

from sea_eval.evaluators.answers import Status
from sea_eval.evaluators.local import classifier
from sea_eval.evaluators.local.classifier import LocalSettings
from sea_eval.evaluators.local.devices import choose_batch_size
from sea_eval.evaluators.preprocessors import Jpeg, Preprocessor
from sea_eval.evaluators.registry import get_adapter_class
from sea_eval.zoo.classes import load_imagenet_classes
from sea_eval.zoo.models import load_model
from tests.evaluators.local.targets import (
    NAN_FOR_RED_MODEL,
    connect_target,
    create_settings,
    encode_image,
    list_predictions,
)
from tests.helpers import tiny


def test_timm_target_returns_top_label_and_score():
    target = get_adapter_class("local")(create_settings("timm:resnet18.a1_in1k", device="cpu"))
    target_info, model = target.connect(None), load_model("timm:resnet18.a1_in1k")
    assert (target_info.classes, target_info.fingerprint) == (
        load_imagenet_classes(),
        model.fingerprint,
    )
    ((label,),) = (response.labels for response in target.ask([encode_image(data.coffee())], None))
    scores = model(transforms.ToTensor()(data.coffee())[None]).softmax(1)
    assert (label.name, label.id) == ("espresso", "967")
    assert label.score == pytest.approx(float(scores.max()), abs=1e-5)


def test_responses_keep_order_across_image_sizes_and_ignore_autocast():
    target = connect_target(classes=tiny.CLASSES, device="cpu")
    images = [
        encode_image((90, 90, 99)),
        encode_image("red", (9, 30)),
        encode_image("green", (9, 30)),
        encode_image("blue"),
    ]
    responses = target.ask(images, None)
    assert list_predictions(responses) == ["blue", "red", "green", "blue"]
    with torch.autocast("cpu", torch.bfloat16):
        assert target.ask(images, None) == responses


def test_non_finite_output_fails_only_that_image():
    target = connect_target(NAN_FOR_RED_MODEL)
    assert list_predictions(target.ask([encode_image("red"), encode_image("maroon")], None)) == [
        Status.FAILED,
        "1",
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        {"resize": 256, "crop": 224},
        {"resize": [100, 61], "interpolation": "bicubic"},
        {"crop": 97},
        {"resize": 333},
    ],
)
def test_resize_and_crop_match_torchvision(overrides):
    expected = Image.fromarray(data.chelsea())
    if "resize" in overrides:
        mode = transforms.InterpolationMode(overrides.get("interpolation", "bilinear"))
        expected = transforms.Resize(overrides["resize"], mode)(expected)
    if "crop" in overrides:
        expected = transforms.CenterCrop(overrides["crop"])(expected)
    target = connect_target(**overrides)
    actual = target._apply_preprocessors(target._decode_image(encode_image(data.chelsea())))
    assert torch.equal(actual, transforms.ToTensor()(expected))


def test_crop_changes_model_input():
    pixels = np.full((32, 32, 3), (200, 0, 0), np.uint8)
    pixels[8:24, 8:24] = (0, 0, 200)
    assert list_predictions(connect_target().ask([encode_image(pixels)], None)) == ["0"]
    assert list_predictions(connect_target(crop=16).ask([encode_image(pixels)], None)) == ["2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_file_is_decoded_in_common_encodings(encoding, tmp_path):
    (tmp_path / "classes.txt").write_bytes("crème brûlée \r\n猫\r\n007\r\n\r\n".encode(encoding))
    actual = create_settings(audit_directory=tmp_path, classes="classes.txt").build_spec().classes
    assert actual == ("crème brûlée", "猫", "007")


def test_paths_resolve_against_audit_directory_and_survive_serialization(tmp_path):
    torch.save(tiny.a().state_dict(), tmp_path / "w.pt")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/config.json").touch()
    (tmp_path / "m.onnx").touch()
    assert create_settings("hf:saved", tmp_path).model == f"hf:{tmp_path / 'saved'}"
    assert create_settings("hf:owner/name", tmp_path).model == "hf:owner/name"
    assert create_settings("onnx:m.onnx", tmp_path).model == f"onnx:{tmp_path / 'm.onnx'}"
    settings = create_settings(
        audit_directory=tmp_path, weights="w.pt", mean=0.5, resize=[8, 9], classes=tiny.CLASSES
    )
    assert (settings.build_spec().weights, settings.build_spec().mean) == (
        tmp_path / "w.pt",
        (0.5, 0.5, 0.5),
    )
    for mode in ("python", "json"):
        assert LocalSettings.model_validate(settings.model_dump(mode=mode)) == settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weigths": "w.pt"}, "did you mean 'weights'"),
        ({"weights": "nowhere.pt"}, "nowhere.pt, which does not exist"),
        ({"classes": "nowhere.txt"}, "nowhere.txt: No such file"),
        ({"classes": []}, "at least two"),
        ({"mean": [123.7, 116.3, 103.5]}, "divide it by 255"),
        ({"std": 0}, "above 0"),
        ({"size": 0}, "size"),
        ({"resize": 224, "crop": 256}, "cannot be larger"),
        ({"interpolation": "bicubic"}, "applies to resize"),
        ({"device": "gpu"}, "not one of"),
        ({"model": "hf:./nowhere"}, "neither a directory"),
        ({"model": "timm:resnet50"}, "add a tag"),
    ],
)
def test_invalid_settings_are_rejected_before_loading_model(overrides, message):
    with pytest.raises(ValidationError, match=message):
        create_settings(**overrides)


def record_inputs(target, max_batch_size=None, message="CUDA out of memory"):
    """Return a list that collects the model's input batches. Larger batches raise `message`."""
    batches = []

    def run_model(images, compute_logits=target._compute_logits):
        batches.append(images)
        if max_batch_size is not None and len(images) > max_batch_size:
            raise torch.OutOfMemoryError(message) if "memory" in message else RuntimeError(message)
        return compute_logits(images)

    target._compute_logits = run_model
    return batches


def create_noise_images(count, size=16):
    pixels = np.random.default_rng(0).integers(0, 256, (count, size, size, 3), dtype=np.uint8)
    return [encode_image(image) for image in pixels]


@pytest.fixture
def cuda_batch_sizes(monkeypatch):
    """Make CPU targets use the batch sizes of a CUDA device."""
    monkeypatch.setattr(
        classifier,
        "choose_batch_size",
        lambda _, input_size: choose_batch_size(torch.device("cuda"), input_size),
    )


@pytest.mark.usefixtures("cuda_batch_sizes")
def test_full_cuda_batch_takes_one_forward_pass():
    target = connect_target(size=224, device="cpu")
    assert target.batch_size == 128
    batches = record_inputs(target)
    assert len(target.ask(create_noise_images(128), None)) == 128
    assert [len(batch) for batch in batches] == [128]


@pytest.mark.usefixtures("cuda_batch_sizes")
def test_batch_size_follows_image_size_if_model_has_no_input_size():
    target = connect_target(device="cpu")
    target.ask([encode_image("red", (448, 448))], None)
    assert target.batch_size == 32


@pytest.mark.usefixtures("cuda_batch_sizes")
def test_smoothed_target_takes_one_image_per_batch():
    assert connect_target(defences="smoothing", device="cpu").batch_size == 1


def test_out_of_memory_halves_batch_size_and_keeps_responses():
    target, images = connect_target(device="cpu"), create_noise_images(7)
    expected = target.ask(images, None)
    batches = record_inputs(target, max_batch_size=2)
    responses = target.ask(images, None)
    assert [len(batch) for batch in batches] == [7, 3, *[1] * 7]
    assert target.batch_size == 1
    assert list_predictions(responses) == list_predictions(expected)
    assert [response.labels[0].score for response in responses] == pytest.approx(
        [response.labels[0].score for response in expected], abs=1e-5
    )


@pytest.mark.parametrize(
    ("message", "expected_sizes"), [("CUDA out of memory", [4, 2, 1]), ("shape mismatch", [4])]
)
def test_error_is_raised_if_smaller_batch_cannot_fix_it(message, expected_sizes):
    target = connect_target(device="cpu")
    batches = record_inputs(target, max_batch_size=0, message=message)
    with pytest.raises(RuntimeError, match=message):
        target.ask(create_noise_images(4), None)
    assert [len(batch) for batch in batches] == expected_sizes


@pytest.mark.parametrize("defences", [[], ["jpeg", "bit-depth", "resize-pad"]])
def test_batch_equals_serial_preprocessing(defences):
    target, images = connect_target(defences=defences), create_noise_images(7)
    Image.open(BytesIO(images[0])).convert("L").save(greyscale := BytesIO(), "PNG")
    images.append(greyscale.getvalue())
    expected = [transforms.ToTensor()(Image.open(BytesIO(png)).convert("RGB")) for png in images]
    for defence in target.settings.defences:
        expected = [defence.apply(image) for image in expected]
    batches = record_inputs(target)
    target.ask(images, None)
    [batch] = batches
    assert batch.dtype == torch.float32
    torch.testing.assert_close(
        batch.cpu(), torch.stack(expected), rtol=0, atol=1e-6 * bool(defences)
    )


class CustomDefence(Preprocessor):
    def apply(self, image):
        return image


@pytest.mark.parametrize(
    ("name", "defence_class", "runs_on_caller"),
    [("jpeg", Jpeg, False), (f"python:{__name__}:CustomDefence", CustomDefence, True)],
)
def test_only_built_in_defences_run_in_threads(name, defence_class, runs_on_caller, monkeypatch):
    target, thread_ids = connect_target(defences=[name]), set()
    monkeypatch.setattr(
        defence_class, "apply", lambda _, image: thread_ids.add(threading.get_ident()) or image
    )
    target.ask(create_noise_images(8), None)
    assert (thread_ids == {threading.get_ident()}) == runs_on_caller
