import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from skimage import data

from sea_eval import plugins
from sea_eval.errors import InputError
from sea_eval.zoo.classes import load_imagenet_classes, resolve_classes
from sea_eval.zoo.classifier import Classifier, resize_images
from sea_eval.zoo.models import check_model, load_model
from sea_eval.zoo.pools import POOLS
from sea_eval.zoo.spec import ModelSpec
from tests.helpers import tiny
from tests.zoo import factories

FACTORIES = "python:tests.zoo.factories:"
CAT = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("name", [*POOLS["small"], "hf:google/vit-base-patch16-224"])
def test_pretrained_model_classifies_non_square_image(name):
    model = load_model(name)
    assert model.classes is load_imagenet_classes()
    assert 281 <= model(CAT).argmax() <= 285
    assert not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_classifier_normalizes_once_and_does_not_resize_native_input():
    timm_network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    mean, std = (
        torch.tensor(timm_network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    images = CAT[..., :224, :224]
    assert torch.equal(
        load_model("timm:resnet18.a1_in1k")(images), timm_network((images - mean) / std)
    )


def test_classifier_gradient_reaches_every_pixel_in_float64():
    model = copy.deepcopy(load_model(POOLS["small"][-1])).double()
    images = CAT.double().requires_grad_()
    (gradient,) = torch.autograd.grad(model(images)[0, 0], images)
    assert gradient.dtype == torch.float64
    assert (gradient.abs().sum(1) > 0).all()


@pytest.mark.parametrize("size", [224, 500])
def test_resize_matches_pillow(size):
    expected = Image.fromarray(data.chelsea()).resize((size, size), Image.Resampling.BILINEAR)
    actual = resize_images(CAT, (size, size))[0].permute(1, 2, 0) * 255
    assert np.abs(actual.numpy() - np.array(expected)).max() <= 1.01


def test_fingerprint_is_equal_across_libraries():
    timm_model, transformers_model = (
        load_model("timm:resnet50.a1_in1k"),
        load_model("hf:microsoft/resnet-50"),
    )
    assert (timm_model.fingerprint, timm_model.classes) == (
        transformers_model.fingerprint,
        transformers_model.classes,
    )
    assert timm_model.fingerprint != load_model("timm:resnet18.a1_in1k").fingerprint
    torch.testing.assert_close(timm_model(CAT), transformers_model(CAT), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.texture[1].running_var[3].add_(1e-6),
        lambda network: network.texture[5].weight.copy_(network.texture[5].weight.roll(1, 0)),
    ],
)
def test_fingerprint_changes_with_any_weight(change):
    with torch.no_grad():
        change(network := tiny.a())
    model = load_model("python:tests.helpers.tiny:a")
    assert Classifier("other", tiny.a(), model.classes).fingerprint == model.fingerprint
    assert Classifier(model.name, network, model.classes).fingerprint != model.fingerprint


def test_factory_model_has_no_default_preprocessing():
    model = load_model("python:tests.helpers.tiny:a")
    assert (model.size, model.classes.names) == (None, ("0", "1", "2"))
    assert torch.equal(model(CAT), tiny.a().eval()(CAT))


def test_factory_timm_model_keeps_its_preprocessing():
    model = load_model(FACTORIES + "create_fine_tuned")
    assert (model.size, len(model.classes), float(model.std.max())) == (160, 2, 0.5)


def test_classifier_drops_background_class():
    model = load_model(FACTORIES + "create_with_background_class")
    assert (
        model.classes
        == load_imagenet_classes()
        == load_model(FACTORIES + "create_imagenet_classifier").classes
    )
    assert torch.equal(model(CAT), factories.create_with_background_class().eval()(CAT)[:, 1:])
    assert (
        resolve_classes("m", 1001, ["background", *load_imagenet_classes().names])
        == load_imagenet_classes()
    )
    assert len(resolve_classes("m", 1001, [f"item {n}" for n in range(1001)])) == 1001


def test_class_list_is_imagenet_only_in_imagenet_order():
    first, second, *rest = load_imagenet_classes().names
    assert resolve_classes("m", 1000, [first, second, *rest]) == load_imagenet_classes()
    assert resolve_classes("m", 1000, [second, first, *rest]) != load_imagenet_classes()
    assert (
        resolve_classes("m", 1000, [f"LABEL_{n}" for n in range(1000)]) != load_imagenet_classes()
    )


def test_classifier_converts_probabilities_and_auxiliary_outputs_to_logits():
    torch.testing.assert_close(
        load_model(FACTORIES + "create_with_softmax")(CAT), tiny.a().eval()(CAT).log_softmax(1)
    )
    assert load_model(FACTORIES + "create_with_auxiliary_head")(CAT).shape == (1, 3)


def test_load_model_does_not_modify_factory_instance(tmp_path):
    torch.save(tiny.c().state_dict(), tmp_path / "w.pt")
    load_model(ModelSpec(FACTORIES + "instance", weights=tmp_path / "w.pt"))
    assert (
        load_model(FACTORIES + "instance").fingerprint
        == load_model("python:tests.helpers.tiny:b").fingerprint
    )


def test_load_model_returns_one_instance_to_all_threads():
    spec = ModelSpec("python:tests.helpers.tiny:d", size=11)
    with ThreadPoolExecutor(4) as executor:
        assert len(set(executor.map(load_model, [spec] * 4))) == 1


def test_model_loaded_in_inference_mode_supports_gradients():
    with torch.inference_mode():
        model = load_model(ModelSpec("python:tests.helpers.tiny:d", size=12))
    images = CAT.clone().requires_grad_()
    assert torch.autograd.grad(model(images).sum(), images)[0].any()


def test_load_model_imports_factory_from_current_search_directory(tmp_path):
    fingerprints = set()
    for factory_name in "ab":
        (directory := tmp_path / factory_name).mkdir()
        (directory / "models.py").write_text(
            f"from tests.helpers.tiny import {factory_name} as net", "utf-8"
        )
        plugins.set_search_directory(directory)
        fingerprints.add(load_model("python:models:net").fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "must start with timm:"),
        ("timm:", "must start with timm:"),
        ("timm:resnet18", "tags: a1_in1k, .*tv_in1k"),
        ("timm:resnet18.a1_in1", "did you mean 'resnet18.a1_in1k'"),
        ("timm:resnte18", "did you mean 'resnet18'"),
        ("timm:resnetv2_152", "no weights"),
        ("timm:vit_small_patch14_dinov2.lvd142m", "no classifier head"),
        ("hf:not/a/directory", "neither a directory"),
        ("onnx:model.onnx", "cannot be a surrogate"),
        ("python:no_such_module:net", "cannot import"),
        (FACTORIES + "create_imagenet_classifie", "did you mean 'create_imagenet_classifier'"),
        (FACTORIES + "not_callable", "must be a function"),
    ],
)
def test_check_model_rejects_invalid_name(name, message):
    with pytest.raises(InputError, match=message):
        check_model(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:mobilenetv2_050.lamb_in1k", "not cached and this run is offline"),
        ("timm:legacy_seresnet18.in1k", "not cached and this run is offline"),  # not on the hub
        ("hf:nobody/nothing", "not cached and this run is offline"),
        (FACTORIES + "create_fixed_size", "set size"),
        (FACTORIES + "create_single_output", "one for each class"),
        (FACTORIES + "create_segmenter", "a score for each class"),
        (FACTORIES + "create_non_module", "not dict"),
        (FACTORIES + "raise_error", "raise_error: no licence file$"),
    ],
)
def test_load_model_failure_has_one_line_message(name, message, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(InputError, match=message) as exception_info:
        load_model(name)
    assert "\n" not in str(exception_info.value)


NO_NETWORK_SCRIPT = """
import os, sys
del os.environ["HF_HUB_OFFLINE"]
def exit_on_network_access(event, details):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)
sys.addaudithook(exit_on_network_access)
from sea_eval.zoo.models import load_model
load_model("timm:resnet18.a1_in1k")
assert not {"pydantic", "transformers", "pretrainedmodels", "scipy"} & set(sys.modules)
load_model("hf:microsoft/resnet-50")
"""


@pytest.mark.slow
def test_cached_model_loads_silently_without_network_or_unneeded_imports():
    process = subprocess.run(
        [sys.executable, "-c", NO_NETWORK_SCRIPT], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
