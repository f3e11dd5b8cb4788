"""`timm:<architecture>.<tag>`, or `timm:<architecture>` with a weights file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.models._hub import check_cached_file
from torch import nn

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.zoo.sources.base import LoadedNetwork, ModelSource
from sea_eval.zoo.weights import (
    SkipRandomInit,
    load_state_strictly,
    read_state_dict,
    strip_wrapper_prefixes,
)


class TimmSource(ModelSource):
    def validate_spec(self) -> None:
        name = self.spec.location
        if name in timm.list_pretrained(name):
            if not self.spec.weights and not self._config.num_classes:
                raise InputError(f"{self.spec.name} has no classifier head; choose another tag")
            return
        pretrained_names = timm.list_pretrained()
        architecture, _, tag = name.partition(".")
        if architecture not in timm.list_models():
            raise create_unknown_name_error(
                "timm model", name, pretrained_names if tag else timm.list_models()
            )
        if self.spec.weights and not tag:
            return
        variants = [model for model in pretrained_names if model.partition(".")[0] == architecture]
        if not variants:
            raise InputError(f"timm has no weights for {architecture}; set weights to a file")
        if tag:
            raise create_unknown_name_error("timm model", name, variants)
        tags = ", ".join(variant.partition(".")[2] for variant in variants)
        raise InputError(
            f"{self.spec.name} does not identify its weights; add a tag, as in timm:{variants[0]} "
            f"(tags: {tags}), or set weights to a file"
        )

    def load_network(self) -> LoadedNetwork:
        if self.spec.weights:
            return describe_timm_network(self._load_from_file(self.spec.weights))
        network = self._create_network(
            pretrained=True, pretrained_cfg_overlay=self._find_cached_weights()
        )
        return describe_timm_network(network, _get_class_names(network))

    @property
    def _config(self) -> Any:
        return timm.get_pretrained_cfg(self.spec.location)

    def _create_network(self, **options: Any) -> nn.Module:
        image_size = self.spec.size if self._config.fixed_input_size else None
        with SkipRandomInit():
            return timm.create_model(self.spec.location, img_size=image_size, **options)

    def _load_from_file(self, path: Path) -> nn.Module:
        state = strip_wrapper_prefixes(read_state_dict(path))
        heads = self._config.classifier
        head_weight = state.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
        network = self._create_network(
            num_classes=None if head_weight is None else len(head_weight)
        )
        load_state_strictly(network, state, path)
        return network

    def _find_cached_weights(self) -> dict[str, Any] | None:
        """Return a config overlay for the cached file; without one, timm always queries the hub."""
        from huggingface_hub import constants, try_to_load_from_cache

        config = self._config
        if not config.hf_hub_id:
            if constants.HF_HUB_OFFLINE and not check_cached_file(config.url, check_hash=False):
                raise FileNotFoundError("the weights are not cached and this run is offline")
            return None
        default_names = ["model.safetensors", "pytorch_model.bin"]
        for file_name in [config.hf_hub_filename] if config.hf_hub_filename else default_names:
            if isinstance(path := try_to_load_from_cache(config.hf_hub_id, file_name), str):
                return {"file": path, "custom_load": config.custom_load == "hf"}
        return None


def describe_timm_network(network: Any, class_names: Sequence[str] | None = None) -> LoadedNetwork:
    """Return `network` with the preprocessing that its `pretrained_cfg` declares."""
    config = network.pretrained_cfg
    size = max(config["input_size"][1:])
    return LoadedNetwork(
        network, size, config["mean"], config["std"], network.num_classes, class_names
    )


def _get_class_names(network: Any) -> Sequence[str] | None:
    if (subset := infer_imagenet_subset(network)) is None:
        class_names: Sequence[str] | None = network.pretrained_cfg.get("label_names")
        return class_names
    return list(map(ImageNetInfo(subset).index_to_description, range(network.num_classes)))
