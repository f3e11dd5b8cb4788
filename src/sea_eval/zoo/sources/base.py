"""The interface that each model source implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from sea_eval.zoo.spec import Colour, ModelSpec


@dataclass(frozen=True)
class LoadedNetwork:
    """A network with its weights, and the metadata of its source, which the spec may override."""

    network: nn.Module
    size: int | None = None  # the input's height and width in pixels
    mean: Colour = (0.0, 0.0, 0.0)
    std: Colour = (1.0, 1.0, 1.0)
    output_count: int | None = None  # None: determined by a forward pass
    class_names: Sequence[str] | None = None


@dataclass(frozen=True)
class ModelSource(ABC):
    """Loads the models of one name scheme, such as `timm:`."""

    spec: ModelSpec

    @abstractmethod
    def validate_spec(self) -> None:
        """Raise `InputError` for any error that is detectable without loading the model."""

    @abstractmethod
    def load_network(self) -> LoadedNetwork:
        """Create the network and load its weights."""

    def list_files(self) -> list[Path]:
        """Return the user-supplied files that `load_network` reads."""
        return [self.spec.weights] if self.spec.weights else []

    @property
    def missing_file_hint(self) -> str:
        """The fix to suggest when a file of `list_files` does not exist."""
        return "check the path"

    def load_factory(self) -> object:
        """Return the user's code that `load_network` runs, if any."""
        return None
