import os
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from pydantic import ValidationError

from sea_eval.errors import InputError
from tests.evaluators.local.targets import (
    connect_target,
    create_settings,
    encode_image,
    list_predictions,
)
from tests.helpers import tiny

COLOURS = ["red", "blue", "green", "green", "red"]


def write_onnx_model(
    path, shape=("n", 3, "h", "w"), dtype=TensorProto.FLOAT, final_op="Identity", gain=2.0
):
    """Write a model whose logits are `gain` times the channel means, and return its name."""
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node(
            "ReduceMean", ["floats"], ["means"], axes=[1, 2] if shape[3] == 3 else [2, 3]
        ),
        helper.make_node("Mul", ["means", "gain"], ["logits"]),
        helper.make_node(
            final_op, ["logits"], ["scores"], **({"axis": 1} if final_op == "Softmax" else {})
        ),
    ]
    graph = helper.make_graph(
        nodes,
        "colour",
        [helper.make_tensor_value_info("images", dtype, shape)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.full(1, gain, "f4"), "gain")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(
        model, path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0
    )
    return f"onnx:{path}"


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"shape": (1, 3, 8, 8)},
        {"shape": (4, 3, 8, 12)},
        {"shape": (None, 8, 8, 3)},
        {"shape": (1, 8, 8, 3), "dtype": TensorProto.UINT8, "gain": 2 / 255},
        {"dtype": TensorProto.FLOAT16},
        {"final_op": "Softmax"},
    ],
)
def test_onnx_responses_are_independent_of_declared_input_format(overrides, tmp_path):
    target = connect_target(
        write_onnx_model(tmp_path / "m.onnx", **overrides), classes=tiny.CLASSES
    )
    responses = target.ask([encode_image(colour) for colour in COLOURS], None)
    assert list_predictions(responses) == COLOURS
    assert responses[0].labels[0].score == pytest.approx(np.e**2 / (np.e**2 + 2), abs=1e-3)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_onnx_target_applies_normalization_and_defences(tmp_path):
    model, image = write_onnx_model(tmp_path / "m.onnx"), encode_image((140, 100, 120))
    assert list_predictions(connect_target(model).ask([image], None)) == ["0"]
    assert list_predictions(connect_target(model, mean=[0.5, 0, 0.5]).ask([image], None)) == ["1"]
    assert list_predictions(connect_target(model, defences=["smoothing"]).ask([image], None)) == [
        "0"
    ]


def test_fingerprint_covers_external_weights_file(tmp_path):
    target = connect_target(write_onnx_model(tmp_path / "m.onnx"))
    original = target.connect(None).fingerprint
    assert target.connect(None).fingerprint == original
    (tmp_path / "m.onnx.data").write_bytes(np.float32(3).tobytes())
    assert target.connect(None).fingerprint != original


@pytest.mark.parametrize(
    ("model_options", "overrides", "message"),
    [
        ({"shape": (1, 3, 8, 8)}, {"size": 9}, "remove the key size"),
        ({"shape": (1, 1, 8, 8)}, {}, "batch of RGB images"),
        ({"dtype": TensorProto.INT64}, {}, "batch of RGB images"),
        ({"dtype": TensorProto.UINT8}, {"mean": 0.5}, "remove the keys mean"),
        ({}, {"classes": ["cat", "dog"]}, "has 3 outputs"),
    ],
)
def test_incompatible_onnx_file_is_rejected(model_options, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        connect_target(write_onnx_model(tmp_path / "m.onnx", **model_options), **overrides)


def test_errors_name_missing_file_corrupt_file_or_missing_runtime(tmp_path, monkeypatch):
    name = f"onnx:{tmp_path / 'm.onnx'}"
    with pytest.raises(ValidationError, match="no ONNX file"):
        create_settings(name)
    (tmp_path / "m.onnx").write_bytes(b"not a model")
    with pytest.raises(InputError, match=r"cannot load .*m\.onnx"):
        connect_target(name)
    with pytest.raises(ValidationError, match="CPU only"):
        create_settings(name, device="cuda")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ValidationError, match="needs onnxruntime"):
        create_settings(name)
