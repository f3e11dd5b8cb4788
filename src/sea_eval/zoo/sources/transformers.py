"""`hf:<repository>` or `hf:<directory>`: an image classifier of the transformers library."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils._validators import validate_repo_id
from PIL import Image
from torch import Tensor, nn

from sea_eval.errors import InputError
from sea_eval.zoo.hub import load_cache_first
from sea_eval.zoo.sources.base import LoadedNetwork, ModelSource
from sea_eval.zoo.spec import Colour


class TransformersSource(ModelSource):
    def list_files(self) -> list[Path]:
        directory = Path(self.spec.location)
        if not directory.is_dir():
            return []
        prefixes = ("config", "preprocessor", "processor", "model", "pytorch_model")
        paths = (
            path
            for path in directory.iterdir()
            if path.name.startswith(prefixes) and path.suffix in (".json", ".safetensors", ".bin")
        )
        return sorted({directory / "config.json", *paths})

    def validate_spec(self) -> None:
        if self.spec.weights:
            raise InputError(
                f"{self.spec.name} does not accept the key weights ({self.spec.weights});"
                " write the model's directory after hf: instead"
            )
        try:
            if not Path(self.spec.location).is_dir():
                validate_repo_id(self.spec.location)
        except HFValidationError as error:
            raise InputError(
                f"{self.spec.name} is neither a directory nor a repository of the form owner/name"
            ) from error

    def load_network(self) -> LoadedNetwork:
        return load_cache_first(self.spec.location, self._load_pretrained, _download_model)

    def _load_pretrained(self, name: str, **options: Any) -> LoadedNetwork:
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        network, loading_info = AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing_keys := loading_info["missing_keys"]:
            raise InputError(
                f"{self.spec.name} is not a trained classifier: its weights have no tensor"
                f" {min(missing_keys)}"
            )
        class_names = [label for _, label in sorted(network.config.id2label.items())]
        if self.spec.size and self.spec.mean and self.spec.std:
            return LoadedNetwork(network, class_names=class_names)
        try:
            processor = AutoImageProcessor.from_pretrained(name, **options)
        except OSError as error:
            raise OSError("no preprocessor_config.json; set size, mean and std") from error
        # Processor options differ between model families, so infer them from uniform images.
        images = [Image.new("RGB", (224, 224), colour) for colour in ("black", "white", "red")]
        processed = processor(images, return_tensors="pt")["pixel_values"]
        height, width = processed.shape[-2:]
        black, white, red = processed[..., height // 2, width // 2].double()
        mean, std = -black / (white - black), 1 / (white - black)
        if red[0] == black[0]:
            network, mean, std = _BgrInput(network), mean.flip(0), std.flip(0)
        return LoadedNetwork(
            network, width, _round_colour(mean), _round_colour(std), len(class_names), class_names
        )


class _BgrInput(nn.Module):
    """Adapts a network that expects its channels in BGR order to RGB input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return self.network(images.flip(1))


def _download_model(repository: str) -> None:
    """Cache the configuration and one copy of the weights, preferring safetensors."""
    snapshot = Path(snapshot_download(repository, allow_patterns=["*.json", "model*.safetensors"]))
    if not any(snapshot.glob("model*.safetensors")):
        snapshot_download(repository, allow_patterns=["pytorch_model*.bin"])


def _round_colour(channels: Tensor) -> Colour:
    red, green, blue = (float(f"{value:.6g}") for value in channels)
    return red, green, blue
