"""Parse raw responses into predictions that metrics can compare."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from sea_eval.evaluators.adapter import AnswerForm
from sea_eval.evaluators.answers import Answer, Label, Prompt, Status
from sea_eval.pipeline.scoring.free_text import is_refusal, match_choice, normalize_text
from sea_eval.pipeline.storage.manifest import TargetRecord
from sea_eval.zoo.classes import ClassList, normalize_label

MAX_DISPLAYED_LABELS = 5

# A target's `form`, with "text" subdivided by the prompt's `style`.
ResponseFormat = Literal["class", "ranking", "label", "description", "choice"]
MissingReason = Literal["refused", "empty", "abstained", "failed", "unasked", "unreadable"]
MISSING_REASONS: tuple[MissingReason, ...] = get_args(MissingReason)
_MISSING_REASON_BY_STATUS: dict[Status, MissingReason] = {
    Status.REFUSED: "refused",
    Status.EMPTY: "empty",
    Status.ABSTAINED: "abstained",
    Status.FAILED: "failed",
    Status.UNREACHED: "failed",
}


@dataclass(frozen=True)
class Prediction:
    """A parsed response.

    Attributes:
        missing_reason: Why there is no usable prediction, or None if there is one.
        display_text: The response in readable form, or the error detail.
        top1_label: The highest-ranked label, or the normalized text.
        top1_label_keys: Comparison keys of the top-1 label. Two labels are equal if they share
            a name or an ID, because Google returns some names under two IDs.
        all_label_keys: Comparison keys of all labels.
        class_index: Index of the top-1 label in the target's classes, if it is one of them.
        labels: All returned labels with their scores, in rank order. Empty for free text.
    """

    missing_reason: MissingReason | None = None
    display_text: str = ""
    top1_label: str = ""
    top1_label_keys: frozenset[str] = frozenset()
    all_label_keys: frozenset[str] = frozenset()
    class_index: int | None = None
    labels: tuple[Label, ...] = ()


@dataclass(frozen=True)
class TargetPrompt:
    """A target and one of its prompts. `prompt` is None if the target takes no prompt."""

    target: TargetRecord
    prompt: Prompt | None

    @property
    def prompt_name(self) -> str:
        return self.prompt.name if self.prompt else ""

    @cached_property
    def classes(self) -> ClassList | None:
        """The prompt's choices if it has any, otherwise the target's classes."""
        choices = self.prompt.choices if self.prompt else ()
        return ClassList(choices) if choices else self.target.classes

    @property
    def response_format(self) -> ResponseFormat:
        style = self.prompt.style if self.prompt else "label"
        return style if self.target.form == "text" else self.target.form

    @cached_property
    def source_classes(self) -> list[str]:
        """The canonical names of the target's `source_classes`."""
        return [self.resolve_class_name(name) for name in self.target.source_classes]

    def resolve_class_name(self, label: str) -> str:
        """Return the canonical name of `label`: that of its class, else its normalized form."""
        if self.classes and (class_index := self.classes.find_index(label)) is not None:
            return self.classes.get_unique_name(class_index)
        return normalize_label(label)

    def find_source_class(self, label: str | None, clean: Prediction) -> str | None:
        """Return the canonical name of `label`, else of the `clean` prediction, else None."""
        if label:
            return self.resolve_class_name(label)
        if clean.missing_reason or self.response_format == "description":
            return None
        if self.classes and clean.class_index in range(len(self.classes)):
            return self.classes.get_unique_name(clean.class_index or 0)
        return self.resolve_class_name(clean.top1_label)

    def includes_image(self, source_class: str | None, clean: Prediction) -> bool:
        """Return whether an image is, or may be, in one of the target's `source_classes`."""
        if not self.source_classes:
            return True
        if source_class is None:  # an empty list of labels rules out every class
            return clean.missing_reason != "empty" or self.target.form == "text"
        return source_class in self.source_classes

    def matches_label(self, prediction: Prediction, label: str) -> bool:
        """Return whether `prediction` is `label`: by index if that is a class, else by name."""
        if self.classes and (class_index := self.classes.find_index(label)) is not None:
            return prediction.class_index == class_index
        return normalize_label(prediction.top1_label) == normalize_label(label)


def list_target_prompts(target: TargetRecord) -> list[TargetPrompt]:
    """Pair `target` with each of its prompts."""
    return [TargetPrompt(target, prompt) for prompt in target.prompts]


def parse_prediction(
    response: Answer | None, form: AnswerForm, classes: ClassList | None
) -> Prediction:
    """Parse a stored response.

    Args:
        response: The raw response, or None if the query was never sent.
        form: The target's output form.
        classes: The target's classes or the prompt's choices, if known.

    Returns:
        The prediction. An unusable response gives one with `missing_reason` set.
    """
    if response is None:
        return Prediction("unasked")
    if response.status is not Status.OK:
        return Prediction(
            _MISSING_REASON_BY_STATUS[response.status], response.detail or response.text
        )
    if form == "text":
        return _parse_text(response.text, classes)
    return _parse_labels(response.labels, form, classes) if response.labels else Prediction("empty")


def _parse_text(text: str, choices: ClassList | None) -> Prediction:
    normalized_text = normalize_text(text)
    is_choice = choices is not None and normalized_text in map(normalize_text, choices.names)
    if not is_choice and is_refusal(text):  # "unknown" may be one of the choices
        return Prediction("refused", text)
    choice = match_choice(text, choices.names) if choices else None
    if not (label := choice or normalized_text):
        return Prediction("empty", text)
    class_index = choices.find_index(choice) if choices and choice else None
    return Prediction(None, text, label, frozenset({label}), frozenset({label}), class_index)


def _parse_labels(
    labels: tuple[Label, ...], form: AnswerForm, classes: ClassList | None
) -> Prediction:
    top1 = labels[0]
    if form == "class" and top1.id is not None:
        # Compare by class index only: ImageNet has two classes named "crane".
        top1_keys = all_keys = frozenset({top1.id})
        class_index = int(top1.id) if classes and top1.id.isdecimal() else None
    else:
        top1_keys = _build_label_keys(top1)
        all_keys = top1_keys.union(*map(_build_label_keys, labels[1:]))
        class_index = classes.find_index(top1.name) if classes else None
    display_text = ", ".join(label.name for label in labels[:MAX_DISPLAYED_LABELS])
    return Prediction(None, display_text, top1.name, top1_keys, all_keys, class_index, labels)


def _build_label_keys(label: Label) -> frozenset[str]:
    name = " ".join(label.name.casefold().split())
    return frozenset({f"name {name}", *([f"id {label.id}"] if label.id else [])})
