"""Data types for the queries sent to a target and the responses that it returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Status(StrEnum):
    """The outcome of one query."""

    OK = "ok"
    REFUSED = "refused"  # blocked by content moderation, or declined by the model
    EMPTY = "empty"  # the response contains no label or text
    ABSTAINED = "abstained"  # a defence made no prediction
    FAILED = "failed"  # a permanent error that is specific to this image
    UNREACHED = "unreached"  # retries exhausted on transient errors; a resumed run retries it


@dataclass(frozen=True)
class Label:
    """One predicted label.

    Attributes:
        name: The label's text.
        id: The target's identifier for the label, such as a class index or Google's `mid`.
        score: The target's confidence, if it reports one.
    """

    name: str
    id: str | None = None
    score: float | None = None

    def __post_init__(self) -> None:
        _replace_surrogates_in_fields(self, "name", "id")


@dataclass(frozen=True)
class Answer:
    """A target's response to one image.

    Attributes:
        status: The outcome of the query.
        labels: The predicted labels, highest ranked first.
        text: Free text as received; scoring normalizes it.
        detail: The reason for a `status` other than OK.
    """

    status: Status = Status.OK
    labels: tuple[Label, ...] = ()
    text: str = ""
    detail: str = ""

    def __post_init__(self) -> None:
        _replace_surrogates_in_fields(self, "text", "detail")


def _replace_surrogates_in_fields(instance: Label | Answer, *field_names: str) -> None:
    """Make the fields encodable, whether they come from a target or from a stored run."""
    for name in field_names:
        if isinstance(text := getattr(instance, name), str) and not text.isascii():
            object.__setattr__(instance, name, replace_surrogates(text))


def replace_surrogates(text: str) -> str:
    """Replace each unpaired UTF-16 surrogate, which JSON allows but UTF-8 does not, with "?"."""
    return text.encode(errors="replace").decode()


def ranking(labels: Iterable[Label]) -> Answer:
    """Build a response from a list of labels.

    Args:
        labels: If all have a score, they are sorted by descending score, with ties broken by
            `id`. Otherwise their order is kept.

    Returns:
        A response with status OK, or EMPTY if `labels` is empty.
    """
    ranked = list(labels)
    if all(label.score is not None for label in ranked):
        ranked.sort(key=lambda label: (-(label.score or 0), label.id or ""))
    return Answer(Status.OK if ranked else Status.EMPTY, tuple(ranked))


@dataclass(frozen=True)
class Prompt:
    """The text sent to a vision-language model with each image.

    Attributes:
        name: Identifies the prompt in stored responses and reports.
        text: The text to send.
        style: The expected form of the response, which determines how it is scored.
        choices: The permitted responses, if `style` is "choice".
    """

    name: str
    text: str
    style: Literal["label", "description", "choice"] = "label"
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Query:
    """One arm's variant of one image, to be sent to a target with one prompt."""

    image_id: int  # the image's ID in the run database
    arm: str
    png: bytes
    prompt: Prompt | None = None
