"""Adapter for a transformers vision-language model that runs on this machine."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import JsonValue, ValidationInfo, field_validator

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import Adapter, TargetFacts
from sea_eval.evaluators.answers import Answer, Prompt
from sea_eval.evaluators.prompts import NonEmptyString, PromptedSettings, build_text_response
from sea_eval.evaluators.secrets import Secrets
from sea_eval.settings import resolve_audit_path
from sea_eval.zoo.hub import describe_error, load_cache_first


class LocalVlmSettings(PromptedSettings):
    """The keys of a target of kind `local-vlm`."""

    OPERATIONAL_KEYS = PromptedSettings.OPERATIONAL_KEYS | {"device"}

    model: NonEmptyString
    device: str = "auto"
    processor: dict[str, JsonValue] = {}  # noqa: RUF012  # options of the model's image processor

    @field_validator("model")
    @classmethod
    def _resolve_model_path(cls, model: str, info: ValidationInfo) -> str:
        location = model.removeprefix("hf:")
        directory = resolve_audit_path(Path(location), info)
        return str(directory) if directory.is_dir() else location


class LocalVlm(Adapter[LocalVlmSettings]):
    """A vision-language model on this machine, loaded with transformers."""

    settings_type = LocalVlmSettings
    form = "text"
    deterministic = True
    _model: Any

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return self.settings.resolved_prompts

    def connect(self, secrets: Secrets) -> TargetFacts:
        from sea_eval.zoo.devices import choose_device

        device = choose_device(self.settings.device)
        try:
            self._processor, self._model = load_cache_first(self.settings.model, _load_model)
            self._model.to(device)
        except Exception as error:
            raise InputError(
                f"cannot load {self.settings.model}: {describe_error(error)}"
            ) from error
        for option, value in self.settings.processor.items():
            if not hasattr(self._processor.image_processor, option):
                raise InputError(f"processor: {self.settings.model} has no option {option!r}")
            setattr(self._processor.image_processor, option, value)
        return TargetFacts()

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        from sea_eval.evaluators.local.devices import use_float32_inference

        assert prompt
        # Its lock also protects tokenizers and models that keep state between calls.
        with use_float32_inference(self._model.device):
            return [self._generate_response(png, prompt) for png in images]

    def close(self) -> None:
        self._model = None

    def _generate_response(self, png: bytes, prompt: Prompt) -> Answer:
        content = [
            {"type": "image", "image": Image.open(BytesIO(png)).convert("RGB")},
            {"type": "text", "text": prompt.text},
        ]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device)
        output = self._model.generate(
            **inputs, do_sample=False, num_beams=1, max_new_tokens=self.settings.max_tokens
        )
        tokens = output[0, inputs["input_ids"].shape[1] :]
        text = self._processor.decode(tokens, skip_special_tokens=True)
        return build_text_response(text, is_truncated=len(tokens) == self.settings.max_tokens)


def _load_model(name: str, **options: Any) -> tuple[Any, Any]:
    """Return the processor and the float32 model. `options` are passed to `from_pretrained`."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(name, **options)  # type: ignore[no-untyped-call]
    model_and_info: Any = AutoModelForImageTextToText.from_pretrained(
        name, dtype="float32", output_loading_info=True, **options
    )
    model, loading_info = model_and_info
    if missing_keys := loading_info["missing_keys"]:
        raise InputError(f"the checkpoint is missing the parameter {min(missing_keys)}")
    return processor, model
