import argparse
import os
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from sea_eval.errors import InputError
from sea_eval.zoo.models import load_model
from sea_eval.zoo.spec import ModelSpec
from tests.helpers import tiny

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class CodeExecutionPayload:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def load_tiny_model(path):
    return load_model(ModelSpec("python:tests.helpers.tiny:a", weights=path))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "state_dict": add_prefix("module.", state),
            "args": argparse.Namespace(lr=1),
        },
        lambda state: {"model": add_prefix("module._orig_mod.", state), "epoch": 3},
        lambda state: {"state_dict": add_prefix("model.", state)},
        lambda state: {
            "model_state_dict": {name: tensor.double() for name, tensor in state.items()}
        },
    ],
)
def test_load_model_unwraps_common_checkpoint_layouts(wrap, tmp_path):
    torch.save(wrap(tiny.b().state_dict()), tmp_path / "w.pt")
    torch.testing.assert_close(load_tiny_model(tmp_path / "w.pt")(IMAGES), tiny.b().eval()(IMAGES))


def test_timm_head_size_follows_weights_file(tmp_path):
    trained = timm.create_model("test_resnet", num_classes=4).eval()
    save_file(trained.state_dict(), path := tmp_path / "w.safetensors")
    overrides = {"name": "timm:test_resnet", "weights": path, "mean": (0, 0, 0), "std": (1, 1, 1)}
    model = load_model(ModelSpec(**overrides, size=16))
    assert model.classes.names == ("0", "1", "2", "3")
    torch.testing.assert_close(model(IMAGES), trained(IMAGES))
    with pytest.raises(InputError, match=r"classes has 2 names.* 4 outputs"):
        load_model(ModelSpec(**overrides, classes=("cat", "dog")))


def test_timm_transformer_is_created_for_configured_size(tmp_path):
    trained = timm.create_model("test_vit", num_classes=2, img_size=32).eval()
    torch.save(trained.state_dict(), path := tmp_path / "w.pth")
    model = load_model(ModelSpec("timm:test_vit", weights=path, size=32))
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(model(images), trained((images - model.mean) / model.std))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("colour"), r"1 missing \(colour\)"),
        (lambda state: state.update(extra=torch.ones(1)), r"1 unexpected \(extra\)"),
        (lambda state: state.update(colour=torch.ones(3)), r"1 with the wrong shape \(colour\)"),
        (lambda state: state.clear(), "contains no tensors"),
    ],
)
def test_load_model_rejects_mismatched_weights(change, message, tmp_path):
    change(state := tiny.b().state_dict())
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        load_tiny_model(tmp_path / "w.pt")


def test_load_model_does_not_execute_pickled_code(tmp_path):
    torch.save(
        {"state_dict": {}, "hook": CodeExecutionPayload(tmp_path / "executed")}, tmp_path / "w.pt"
    )
    with pytest.raises(InputError, match="never run"):
        load_tiny_model(tmp_path / "w.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04cut"])
def test_damaged_weights_error_names_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_tiny_model(tmp_path / name)


def test_model_cache_distinguishes_weights_by_content(tmp_path):
    first, second = tmp_path / "1.safetensors", tmp_path / "2.safetensors"
    save_file(tiny.b().state_dict(), first)
    save_file(tiny.c().state_dict(), second)
    original, file_status = load_tiny_model(first), first.stat()
    assert load_tiny_model(first) is original
    assert load_tiny_model(second).fingerprint != original.fingerprint
    first.write_bytes(second.read_bytes())
    os.utime(first, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    assert load_tiny_model(first).fingerprint == load_tiny_model(second).fingerprint
    torch.testing.assert_close(original(IMAGES), tiny.b().eval()(IMAGES))
