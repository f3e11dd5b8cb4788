"""The configuration keys that describe a model, shared by local targets and surrogates."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sea_eval.settings import AuditPath, ClassNames, Settings, resolve_audit_path
from sea_eval.zoo.spec import Colour, ModelSpec

ImageSize = Annotated[int, Field(ge=1, le=8192, strict=True)]  # a height or width in pixels


class ModelSettings(Settings):
    """A model's name, and the properties that supplement or override those of its source."""

    model: str
    weights: AuditPath | None = None
    classes: ClassNames | None = None
    size: ImageSize | None = None
    mean: Colour | None = None
    std: Colour | None = None
    model_folder: AuditPath | None = None

    def build_spec(self) -> ModelSpec:
        """Return these settings as the argument of `load_model`."""
        return ModelSpec(
            self.model,
            self.weights,
            self.classes,
            self.size,
            self.mean,
            self.std,
            self.model_folder,
        )

    @field_validator("model")
    @classmethod
    def _resolve_model_path(cls, model: str, info: ValidationInfo) -> str:
        scheme, _, location = model.partition(":")
        if scheme not in ("onnx", "hf") or not location:
            return model
        path = resolve_audit_path(Path(location), info)
        is_local = scheme == "onnx" or path.is_dir() or location.startswith((".", "~"))
        return f"{scheme}:{path}" if is_local else model

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _broadcast_to_channels(cls, value: Any) -> Any:
        return (value,) * 3 if isinstance(value, int | float) else value

    @field_validator("mean", "std")
    @classmethod
    def _validate_range(cls, values: Colour | None, info: ValidationInfo) -> Colour | None:
        if values and max(values) > 1:
            raise ValueError(f"must be on a scale of 0 to 1, got {list(values)}; divide it by 255")
        if values and info.field_name == "std" and min(values) <= 0:
            raise ValueError(f"must be above 0, got {list(values)}")
        return values

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        """Raise `InputError` for any error that is detectable without loading the model."""
        from sea_eval.zoo.models import check_model

        check_model(self.build_spec())
        return self
