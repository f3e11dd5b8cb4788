"""Validates model specs without loading them, and loads each model once per process."""

import threading
from pkgutil import resolve_name

import torch

from sea_eval.errors import InputError
from sea_eval.files import hash_file
from sea_eval.zoo.classes import resolve_classes
from sea_eval.zoo.classifier import Classifier, extract_logits
from sea_eval.zoo.hub import describe_error
from sea_eval.zoo.sources.base import LoadedNetwork, ModelSource
from sea_eval.zoo.spec import ModelSpec

# Imported on first use, so that a timm model does not import transformers.
SOURCES = {
    "timm": "sea_eval.zoo.sources.timm:TimmSource",
    "hf": "sea_eval.zoo.sources.transformers:TransformersSource",
    "python": "sea_eval.zoo.sources.factory:FactorySource",
    "folder": "sea_eval.zoo.sources.checkpoint:CheckpointSource",
}

_DEFAULT_PROBE_SIZE = 224

_cache_lock = threading.RLock()  # re-entrant, since a user's factory may call load_model
_model_cache: dict[ModelSpec, tuple[object, Classifier]] = {}  # each model with its version


def check_model(spec: ModelSpec | str) -> None:
    """Raise `InputError` for any error in `spec` that is detectable without loading the model."""
    if messages := describe_missing_files(spec):
        raise InputError(messages[0])


def describe_missing_files(spec: ModelSpec | str) -> list[str]:
    """Return one message for each file of the model that the user has not supplied.

    Raises:
        InputError: `spec` is invalid in any other way.
    """
    source = _create_source(spec)
    source.validate_spec()
    return [
        f"{source.spec.name} needs {path}, which does not exist; {source.missing_file_hint}"
        for path in source.list_files()
        if not path.is_file()
    ]


def load_model(spec: ModelSpec | str) -> Classifier:
    """Load a classifier on the CPU, in float32 and in evaluation mode.

    The result is cached, and is reloaded only when the model's files or factory change. Copy it
    before modifying it or moving it to another device.

    Args:
        spec: A `ModelSpec`, or a model name such as "timm:resnet50.a1_in1k".

    Returns:
        A module that maps images of shape (N, 3, H, W) in [0, 1] to logits of shape (N, classes).

    Raises:
        InputError: The spec is invalid, or the weights are missing or cannot be loaded.
    """
    with _cache_lock:
        check_model(spec)
        source = _create_source(spec)
        spec = source.spec
        try:
            version = (source.load_factory(), [hash_file(path) for path in source.list_files()])
            if spec not in _model_cache or _model_cache[spec][0] != version:
                # Tensors created in inference mode cannot be used to compute gradients.
                with torch.inference_mode(False):
                    _model_cache[spec] = (version, build_classifier(spec, source.load_network()))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot load {spec.name}: {describe_error(error)}") from error
        return _model_cache[spec][1]


def build_classifier(spec: ModelSpec, loaded: LoadedNetwork) -> Classifier:
    """Wrap a loaded network as a `Classifier`. Values set in `spec` override those of `loaded`.

    Raises:
        InputError: The network rejects the input size, or its outputs do not match the classes.
    """
    network = loaded.network.cpu().float().eval()
    size = spec.size or loaded.size
    output_count, ends_in_softmax = loaded.output_count, False
    if output_count is None or size != loaded.size:
        scores = _probe_network(spec.name, network, size or _DEFAULT_PROBE_SIZE)
        output_count = scores.shape[1]
        ends_in_softmax = bool((scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-3)
    classes = resolve_classes(spec.name, output_count, spec.classes or loaded.class_names)
    mean, std = spec.mean or loaded.mean, spec.std or loaded.std
    return Classifier(spec.name, network, classes, size, mean, std, ends_in_softmax)


def _create_source(spec: ModelSpec | str) -> ModelSource:
    spec = ModelSpec(spec) if isinstance(spec, str) else spec
    if spec.scheme == "onnx":
        raise InputError(
            f"{spec.name} provides no gradients, so it cannot be a surrogate; use it as a target"
        )
    if spec.scheme not in SOURCES or not spec.location:
        schemes = ", ".join(f"{scheme}:" for scheme in SOURCES)
        raise InputError(
            f"model {spec.name!r} must start with {schemes} or, for a target, onnx:, "
            "as in timm:resnet50.a1_in1k"
        )
    source: ModelSource = resolve_name(SOURCES[spec.scheme])(spec)
    return source


def _probe_network(model_name: str, network: torch.nn.Module, size: int) -> torch.Tensor:
    """Return the outputs for two uniformly grey images, of shape (2, outputs)."""
    images = torch.tensor([0.25, 0.75]).view(2, 1, 1, 1).repeat(1, 3, size, size)
    try:
        with torch.no_grad():
            output = network(images)
    except Exception as error:
        raise InputError(
            f"{model_name} fails on RGB images of {size} by {size} pixels"
            f" ({describe_error(error)}); set size to the model's input size"
        ) from error
    scores = extract_logits(output)
    if scores.ndim != 2 or len(scores) != 2:
        raise InputError(
            f"{model_name} must return a score for each class, in shape (images, classes);"
            f" got shape {tuple(scores.shape)} for 2 images"
        )
    return scores
