"""Loader for `onnx:<file>` classifiers, which onnxruntime runs on the CPU."""

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sea_eval.errors import InputError
from sea_eval.files import hash_file
from sea_eval.zoo.classifier import Classifier, resize_images
from sea_eval.zoo.hub import describe_error
from sea_eval.zoo.models import build_classifier
from sea_eval.zoo.sources.base import LoadedNetwork
from sea_eval.zoo.spec import ModelSpec

_FLOAT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}
_UINT8_TYPE = "tensor(uint8)"


def check_onnx_model(spec: ModelSpec) -> None:
    """Validate an ONNX model's specification without loading the model.

    Raises:
        InputError: The file or onnxruntime is missing, or `spec.weights` is set.
    """
    if not Path(spec.location).is_file():
        raise InputError(f"model: there is no ONNX file at {spec.location!r}")
    if spec.weights:
        raise InputError(f"{spec.name} already contains weights; remove the key weights")
    if find_spec("onnxruntime") is None:
        raise InputError(f"{spec.name} needs onnxruntime: pip install onnxruntime")


def load_onnx_model(spec: ModelSpec) -> Classifier:
    """Load an ONNX file as a classifier, whose fingerprint is a hash of the model's files.

    Raises:
        InputError: The file is invalid, or its input or output is incompatible with `spec`.
    """
    path = Path(spec.location)
    network = _OnnxNetwork(_create_session(path), spec)
    height, width = network.input_size or (None, None)
    if network.input_size and spec.size and (spec.size, spec.size) != network.input_size:
        raise InputError(
            f"{spec.name} takes {height} by {width} pixels, but size is {spec.size}; "
            "remove the key size"
        )
    model = build_classifier(spec, LoadedNetwork(network, size=height if height == width else None))
    # Exporters store large weights in a separate file: model.onnx.data or model.onnx_data.
    files = [path.with_name(path.name + suffix) for suffix in ("", ".data", "_data")]
    hashes = "".join(hash_file(file) for file in files if file.is_file())
    model.fingerprint = hashlib.sha256(hashes.encode()).hexdigest()
    return model


def _create_session(path: Path) -> Any:
    # Official builds send telemetry unless it is disabled before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"cannot load onnx:{path}: {describe_error(error)}") from error


class _OnnxNetwork(nn.Module):
    """Runs a session on batches converted to the layout, dtype and shape that the file declares."""

    def __init__(self, session: Any, spec: ModelSpec) -> None:
        super().__init__()
        inputs = session.get_inputs()
        output_names = [node.name for node in session.get_outputs() if node.type in _FLOAT_TYPES]
        # None marks a dynamic axis.
        shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        is_rgb = len(shape) == 4 and (shape[1] in (3, None) or shape[3] == 3)
        if len(inputs) != 1 or not is_rgb or inputs[0].type not in (*_FLOAT_TYPES, _UINT8_TYPE):
            actual = ", ".join(f"{node.type} {node.shape}" for node in inputs)
            raise InputError(f"{spec.name} must take one batch of RGB images, but takes {actual}")
        if not output_names:
            raise InputError(f"{spec.name} must output a floating-point score for each class")
        if inputs[0].type == _UINT8_TYPE and (spec.mean or spec.std):
            raise InputError(f"{spec.name} takes uint8 pixels; remove the keys mean and std")
        self.session, self.input, self.output_name = session, inputs[0], output_names[0]
        self.fixed_batch_size = shape[0]
        self.is_channels_last = shape[3] == 3 and shape[1] != 3
        height, width = shape[1:3] if self.is_channels_last else shape[2:]
        self.input_size = (height, width) if height and width else None

    def forward(self, images: Tensor) -> Tensor:
        images = resize_images(images, self.input_size) if self.input_size else images
        pixels = (images.permute(0, 2, 3, 1) if self.is_channels_last else images).numpy()
        if self.input.type == _UINT8_TYPE:
            pixels = (255 * pixels).round().clip(0, 255)
        pixels = pixels.astype(_FLOAT_TYPES.get(self.input.type, np.uint8))
        batch_size = self.fixed_batch_size or len(pixels)
        outputs = []
        for start in range(0, len(pixels), batch_size):
            # A partial batch is padded to the fixed size by repeating its images.
            batch = np.resize(pixels[start : start + batch_size], (batch_size, *pixels.shape[1:]))
            (scores,) = self.session.run([self.output_name], {self.input.name: batch})
            # Exporters may keep singleton axes in the output, or drop the batch axis.
            scores = torch.from_numpy(scores).squeeze()
            outputs.append(scores[None] if batch_size == 1 else scores)
        return torch.cat(outputs)[: len(pixels)].float()
