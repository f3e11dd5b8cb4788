"""The interface between a target kind and the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, TypeVar

from pydantic import Field, field_validator

from sea_eval.evaluators.answers import Answer, Prompt
from sea_eval.evaluators.secrets import Secrets
from sea_eval.settings import Settings
from sea_eval.zoo.classes import ClassList

# A single class, a ranked list of labels, or free text.
AnswerForm = Literal["class", "ranking", "text"]


class TargetSettings(Settings):
    """The keys that every `[[targets]]` section accepts."""

    # Keys that cannot affect a response, and may therefore change when a run resumes.
    OPERATIONAL_KEYS: ClassVar[frozenset[str]] = frozenset({"source_classes"})

    name: str = Field(min_length=1)
    kind: str
    max_rate: float | None = Field(default=None, strict=True)
    metric: str | None = None  # validated against the metric registry by the pipeline
    source_classes: tuple[str, ...] | None = Field(default=None, min_length=1)  # default: all
    repeat: bool | None = None  # default: true unless the target is deterministic

    @field_validator("max_rate")
    @classmethod
    def _validate_max_rate(cls, rate: float | None) -> float | None:
        if rate is not None and not 0 <= rate < 1:
            hint = f"; for {rate:g}% write {rate / 100:g}" if 1 <= rate < 100 else ""
            raise ValueError(f"must be a fraction, at least 0 and below 1, got {rate:g}{hint}")
        return rate


@dataclass(frozen=True)
class TargetFacts:
    """Information about a target that is available once it is connected.

    Attributes:
        classes: The classes that the target can predict, or None for an open label set.
        fingerprint: A hash of the model's weights, or None if they are not accessible.
    """

    classes: ClassList | None = None
    fingerprint: str | None = None


SettingsT = TypeVar("SettingsT", bound=TargetSettings)


class Adapter(ABC, Generic[SettingsT]):
    """Base class of target kinds: translates queries, responses and errors for one kind.

    Construction is cheap and needs no secret, model or SDK; `connect` loads those.

    Attributes:
        settings_type: The class that validates this kind's `[[targets]]` section.
        form: The output form: "class", "ranking" or "text".
        deterministic: Whether the same image always gets the same response.
        batch_size: The maximum number of images in one call of `ask`. `connect` and `ask` may
            change it, so callers read it before each batch.
    """

    settings_type: ClassVar[type[TargetSettings]] = TargetSettings
    form: AnswerForm = "class"
    deterministic: bool = False
    batch_size: int = 1

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings

    @property
    def prompts(self) -> tuple[Prompt | None, ...]:
        """The prompts to query each image with; `(None,)` for a target that takes no prompt."""
        return (None,)

    def connect(self, secrets: Secrets) -> TargetFacts:
        """Load the model or build the client, without sending a request.

        Args:
            secrets: The source of API keys.

        Returns:
            The target's classes and weight fingerprint, where they are known.

        Raises:
            InputError: A secret, model or SDK is missing or invalid.
        """
        return TargetFacts()

    @abstractmethod
    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        """Query the target with one batch of images.

        Args:
            images: The contents of at most `batch_size` PNG files.
            prompt: An element of `prompts`.

        Returns:
            One response for each image, in the order of `images`.
        """

    def close(self) -> None:
        """Release the resources that `connect` acquired."""
