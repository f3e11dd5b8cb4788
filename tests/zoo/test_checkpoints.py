import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from sea_eval.errors import InputError
from sea_eval.zoo import models
from sea_eval.zoo.architectures.hgd import Denoiser
from sea_eval.zoo.architectures.tf_slim import _read_layers
from sea_eval.zoo.checkpoints import CHECKPOINTS
from sea_eval.zoo.classes import load_imagenet_classes
from sea_eval.zoo.models import check_model, describe_missing_files, load_model
from sea_eval.zoo.spec import ModelSpec
from tests.zoo import published
from tests.zoo.test_weights import CodeExecutionPayload


@pytest.fixture(autouse=True)
def _isolate_model_cache():
    with mock.patch.dict(models._model_cache, clear=True):
        yield


def assert_logits_match(actual, expected):
    """The tolerance is 1% of the difference between the logits of the two images."""
    assert (actual - expected).abs().max() < 0.01 * (expected[0] - expected[1]).abs().max()


def create_image_pair(size):
    return torch.rand(2, 3, size, size) * torch.tensor([1.0, 0.5]).view(2, 1, 1, 1)


@pytest.mark.parametrize(
    ("name", "write_checkpoint"),
    [
        ("nasnetamobile", published.write_nasnetamobile),
        ("ens3_adv_inc_v3", published.write_ens3_adv_inc_v3),
        ("resnet50_noise_0.50", published.write_noise_trained_resnet50),
        pytest.param("fbresnet152", published.write_fbresnet152, marks=pytest.mark.slow),
        pytest.param("resnet_v2_152", published.write_resnet_v2_152, marks=pytest.mark.slow),
    ],
)
def test_checkpoint_matches_reference_implementation(name, write_checkpoint, tmp_path):
    expected = write_checkpoint(tmp_path)
    model = load_model(ModelSpec(f"folder:{name}", folder=tmp_path))
    images = create_image_pair(model.size)
    assert model.classes == load_imagenet_classes()
    assert_logits_match(model(images), expected(images))


@pytest.mark.slow
def test_hgd_sums_four_denoised_classifiers(tmp_path):
    expected = published.write_hgd(tmp_path)
    images = create_image_pair(96)
    for name, aligned in (("folder:hgd", True), ("folder:hgd_unaligned", False)):
        model = load_model(ModelSpec(name, folder=tmp_path))
        assert (model.size, model.mean.max(), model.std.min()) == (299, 0, 1)
        assert_logits_match(model.network(images), expected(images, aligned))


@pytest.mark.parametrize("aligned", [True, False])
def test_denoiser_matches_reference_implementation(aligned):
    state, expected = published.create_denoiser()
    denoiser = Denoiser(aligned).eval()
    denoiser.load_state_dict(state)
    images = torch.randn(1, 3, 37, 37)
    assert sum(parameter.numel() for parameter in denoiser.parameters()) == 11_033_984
    torch.testing.assert_close(denoiser(images), expected(images, aligned))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_missing_checkpoint_message_names_path_and_url(name, tmp_path):
    checkpoint, spec = CHECKPOINTS[name], ModelSpec(f"folder:{name}", folder=tmp_path)
    for file, message in zip(checkpoint.files, describe_missing_files(spec), strict=True):
        assert str(tmp_path / file) in message
        assert checkpoint.url in message
    with pytest.raises(InputError, match="set model_folder"):
        load_model(f"folder:{name}")


def test_missing_file_messages_omit_existing_files(tmp_path):
    (tmp_path / "denoise_res_015.ckpt").touch()
    assert len(describe_missing_files(ModelSpec("folder:hgd", folder=tmp_path))) == 3
    assert describe_missing_files("timm:resnet18.a1_in1k") == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "folder:fbresnet"}, "did you mean 'fbresnet152'"),
        ({"name": "folder:fbresnet152", "size": 299}, "only size = 224"),
        ({"name": "folder:hgd", "weights": __file__}, "set model_folder"),
    ],
)
def test_check_model_rejects_invalid_checkpoint_settings(fields, message):
    with pytest.raises(InputError, match=message):
        check_model(ModelSpec(**fields))


def test_tf_slim_loader_does_not_execute_pickled_code(tmp_path):
    np.save(
        tmp_path / "tf2torch_resnet_v2_152.npy",
        {"conv1": CodeExecutionPayload(tmp_path / "executed")},
    )
    with pytest.raises(InputError, match="pickled code"):
        load_model(ModelSpec("folder:resnet_v2_152", folder=tmp_path))
    assert not (tmp_path / "executed").exists()


def test_tf_slim_loader_reads_numpy_1_file(tmp_path):
    content = np.array({"conv": {"weights": np.arange(3, dtype="f4")}})
    with (tmp_path / "old.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, np.lib.format.header_data_from_array_1_0(content)
        )
        file.write(pickle.dumps(content, protocol=2).replace(b"numpy._core", b"numpy.core"))
    assert _read_layers(tmp_path / "old.npy")["conv"]["weights"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["ens4_adv_inc_v3", "resnet_v2_152"])
def test_tf_slim_loader_rejects_file_of_other_network(name, tmp_path):
    path = tmp_path / "other.npy"
    np.save(path, {"net/conv1/Conv2D": {"weights": np.ones((64, 3, 7, 7), "f4")}})
    with pytest.raises(InputError, match=r"other\.npy do not"):
        load_model(ModelSpec(f"folder:{name}", weights=path))
