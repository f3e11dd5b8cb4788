"""The `[data]` section: which images to audit, and how to resize them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sea_eval.settings import AuditPath, ClassNames, Settings


class DataConfig(Settings):
    """The `[data]` section.

    Attributes:
        images: The directory that is searched recursively for images.
        labels: A label file. If set, only the images that it lists are audited.
        label_base: The index of the first class in `labels`.
        classes: The class names that the labels refer to.
        limit: Maximum number of images, drawn as a seeded sample.
        size: Height and width of the prepared images, in pixels.
        fit: Whether a non-square image is stretched or center-cropped.
    """

    images: AuditPath
    labels: AuditPath | None = None
    label_base: Literal[0, 1] | None = None
    classes: ClassNames | None = None
    limit: int | None = Field(default=None, gt=0, strict=True)
    size: int = Field(default=224, ge=8, le=4096, strict=True)
    fit: Literal["stretch", "crop"] = "stretch"

    @model_validator(mode="after")
    def _validate_label_base(self) -> Self:
        if self.label_base is not None and self.labels is None:
            raise ValueError(
                f"label_base = {self.label_base} requires a label file;"
                " set labels or remove label_base"
            )
        return self
