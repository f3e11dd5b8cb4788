"""`python:<module>:<function>`: a network created by the user's code."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import nn

from sea_eval import plugins
from sea_eval.errors import InputError
from sea_eval.zoo.sources.base import LoadedNetwork, ModelSource
from sea_eval.zoo.sources.timm import describe_timm_network
from sea_eval.zoo.weights import load_state_strictly, read_state_dict


class FactorySource(ModelSource):
    def load_factory(self) -> Any:
        return plugins.load_reference(self.spec.name)

    def validate_spec(self) -> None:
        if not callable(factory := self.load_factory()):
            raise InputError(
                f"{self.spec.name} must be a function that returns a torch.nn.Module,"
                f" not {type(factory).__name__}"
            )

    def load_network(self) -> LoadedNetwork:
        factory = self.load_factory()
        network = factory if isinstance(factory, nn.Module) else factory()
        if not isinstance(network, nn.Module):
            raise InputError(
                f"{self.spec.name} must return a torch.nn.Module, not {type(network).__name__}"
            )
        if self.spec.weights:
            # A factory may return the same object on every call.
            network = deepcopy(network)
            load_state_strictly(network, read_state_dict(self.spec.weights), self.spec.weights)
        if getattr(network, "pretrained_cfg", None):
            # The user may have replaced the head without updating timm's `num_classes`.
            return replace(describe_timm_network(network), output_count=None)
        return LoadedNetwork(network)
