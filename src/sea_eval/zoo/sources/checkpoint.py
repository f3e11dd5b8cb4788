"""`folder:<name>`: a published checkpoint in the user's `model_folder`. Never downloads."""

from collections import OrderedDict
from pathlib import Path
from pkgutil import resolve_name

import timm
from torch import nn

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.zoo.checkpoints import CHECKPOINTS, Checkpoint
from sea_eval.zoo.sources.base import LoadedNetwork, ModelSource
from sea_eval.zoo.weights import SkipRandomInit, load_state_strictly, read_state_dict, select_prefix


class CheckpointSource(ModelSource):
    @property
    def _checkpoint(self) -> Checkpoint:
        return CHECKPOINTS[self.spec.location]

    def validate_spec(self) -> None:
        if self.spec.location not in CHECKPOINTS:
            raise create_unknown_name_error("folder: model", self.spec.location, CHECKPOINTS)
        # At other sizes some of these networks raise, and fbresnet152 pools only one corner.
        if self.spec.size not in (None, self._checkpoint.size):
            raise InputError(
                f"{self.spec.name} accepts only size = {self._checkpoint.size}, not"
                f" {self.spec.size}"
            )
        if self.spec.weights and len(self._checkpoint.files) > 1:
            raise InputError(f"{self.spec.name} has several files; set model_folder, not weights")

    def list_files(self) -> list[Path]:
        directory = self.spec.folder or Path("<model_folder>")
        return super().list_files() or [directory / name for name in self._checkpoint.files]

    @property
    def missing_file_hint(self) -> str:
        suffix = "" if self.spec.folder or self.spec.weights else " and set model_folder"
        return f"download it from {self._checkpoint.url}{suffix}"

    def load_network(self) -> LoadedNetwork:
        checkpoint = self._checkpoint
        with SkipRandomInit():
            network = resolve_name(checkpoint.loader)(*self.list_files())
        return LoadedNetwork(
            network, checkpoint.size, checkpoint.mean, checkpoint.std, output_count=1000
        )


def load_fbresnet152(path: Path) -> nn.Module:
    from pretrainedmodels import fbresnet152

    network = fbresnet152(num_classes=1000, pretrained=None)
    load_state_strictly(network, read_state_dict(path), path)
    # Its `forward` stores its first feature map as an attribute, which retains the whole graph.
    *body, head = network.named_children()
    return nn.Sequential(OrderedDict([*body, ("flatten", nn.Flatten()), head]))


def load_nasnetamobile(path: Path) -> nn.Module:
    from pretrainedmodels import nasnetamobile

    network: nn.Module = nasnetamobile(num_classes=1000, pretrained=None)
    load_state_strictly(network, read_state_dict(path), path)
    return network


def load_noise_trained_resnet50(path: Path) -> nn.Module:
    network = timm.create_model("resnet50")
    state = read_state_dict(path)
    # The file is of an `nn.Sequential` whose element 0 is a normalization layer without weights.
    load_state_strictly(network, select_prefix("1.", state) or state, path)
    return network
