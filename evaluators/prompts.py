"""Prompts for vision-language models, and conversion of generated text to responses."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sea_eval.errors import create_unknown_name_error
from sea_eval.evaluators.adapter import TargetSettings
from sea_eval.evaluators.answers import Answer, Prompt, Status
from sea_eval.settings import Settings

# Verbatim from the SEA paper, section 4.2.
PROMPTS = {
    "label": Prompt("label", "Output a single-word label in English for this image."),
    "description": Prompt("description", "Describe the image no more than 50 words", "description"),
}

CHOICES_PLACEHOLDER = "{choices}"
DEFAULT_CHOICE_TEXT = (
    f"Which of these does the image show: {CHOICES_PLACEHOLDER}? Reply with exactly one of them."
)

NonEmptyString = Annotated[str, Field(min_length=1)]


class PromptSettings(Settings):
    """One entry of `prompts`: a built-in prompt's name, a closed choice, or custom text."""

    name: NonEmptyString
    text: NonEmptyString | None = None
    style: Literal["label", "description", "choice"] | None = None
    choices: tuple[NonEmptyString, ...] = ()

    @model_validator(mode="after")
    def _validate_style(self) -> Self:
        if self.choices or self.style == "choice" or CHOICES_PLACEHOLDER in (self.text or ""):
            if len({choice.casefold() for choice in self.choices}) < max(2, len(self.choices)):
                raise ValueError(
                    f"prompt {self.name!r} needs two or more `choices`, all different; "
                    f"got {list(self.choices)}"
                )
            if self.style not in (None, "choice"):
                raise ValueError(
                    f"prompt {self.name!r} has `choices`; remove style = {self.style!r}"
                )
        elif self.text is None:
            if self.name not in PROMPTS:
                raise ValueError(
                    f"{create_unknown_name_error('prompt', self.name, PROMPTS)} (or set its `text`)"
                )
            if self.style not in (None, PROMPTS[self.name].style):
                raise ValueError(
                    f"built-in prompt {self.name!r} has a fixed style; "
                    f"remove style = {self.style!r}"
                )
        elif self.style is None:
            # No default: a description scored as a label would change with every word.
            raise ValueError(f'prompt {self.name!r} needs style = "label" or "description"')
        return self

    def build_prompt(self) -> Prompt:
        """Return the prompt that these settings describe."""
        if self.choices:
            template = self.text or DEFAULT_CHOICE_TEXT
            text = template.replace(CHOICES_PLACEHOLDER, ", ".join(self.choices))
            return Prompt(self.name, text, "choice", self.choices)
        if self.text and self.style:
            return Prompt(self.name, self.text, self.style)
        return PROMPTS[self.name]


class PromptedSettings(TargetSettings):
    """The keys of a target that responds to prompts in free text."""

    prompts: tuple[PromptSettings, ...] = (PromptSettings(name="label"),)
    max_tokens: int = Field(256, ge=1, strict=True)

    @field_validator("prompts", mode="before")
    @classmethod
    def _expand_names(cls, entries: Any) -> Any:
        if not isinstance(entries, list | tuple) or not entries:
            raise ValueError(
                f'must be a list of one or more prompts, such as ["label"]; got {entries!r}'
            )
        return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("prompts")
    @classmethod
    def _validate_names(cls, entries: tuple[PromptSettings, ...]) -> tuple[PromptSettings, ...]:
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError(f"must have unique names; got {[entry.name for entry in entries]}")
        return entries

    @property
    def resolved_prompts(self) -> tuple[Prompt, ...]:
        """The configured prompts, with built-in names and choices expanded."""
        return tuple(entry.build_prompt() for entry in self.prompts)


def build_text_response(text: str, is_truncated: bool) -> Answer:
    """Build the response for a model's generated text.

    Args:
        text: The generated text, which is stored unchanged.
        is_truncated: Whether generation stopped at `max_tokens`.

    Returns:
        A response with status OK, or EMPTY if `text` is blank or truncated inside a reasoning
        block.
    """
    ends_in_reasoning = is_truncated and text.count("<think") > text.count("</think")
    if text.strip() and not ends_in_reasoning:
        return Answer(text=text)
    hint = "; max_tokens was reached, so increase it or disable thinking" if is_truncated else ""
    return Answer(Status.EMPTY, text=text, detail=f"the response has no output text{hint}")
