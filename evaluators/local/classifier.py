"""Adapter for an image classifier that runs on this machine."""

from collections.abc import Sequence
from copy import deepcopy
from io import BytesIO
from itertools import groupby
from typing import Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import model_validator
from torch import Tensor

from sea_eval.concurrency import map_in_threads
from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import Adapter, TargetFacts, TargetSettings
from sea_eval.evaluators.answers import Answer, Label, Prompt, Status
from sea_eval.evaluators.local.defences import DEFENCES, Defences
from sea_eval.evaluators.local.devices import choose_batch_size, use_float32_inference
from sea_eval.evaluators.local.onnx_model import check_onnx_model, load_onnx_model
from sea_eval.evaluators.local.smoothing import NonFiniteOutputError, Smoothing
from sea_eval.evaluators.model_settings import ImageSize, ModelSettings
from sea_eval.evaluators.preprocessors import Preprocessor
from sea_eval.evaluators.secrets import Secrets
from sea_eval.zoo.checkpoints import CHECKPOINTS
from sea_eval.zoo.classifier import resize_images
from sea_eval.zoo.devices import choose_device
from sea_eval.zoo.models import check_model, load_model

_NON_FINITE_RESPONSE = Answer(Status.FAILED, detail="the model's output is not finite")


class LocalSettings(TargetSettings, ModelSettings):
    """The keys of a target of kind `local`."""

    OPERATIONAL_KEYS = TargetSettings.OPERATIONAL_KEYS | {"device"}

    device: str = "auto"
    # `resize` and `crop` reproduce the preprocessing of the production system.
    resize: ImageSize | tuple[ImageSize, ImageSize] | None = None  # shorter edge, or height, width
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    crop: ImageSize | None = None  # the size of a square center crop
    defences: Defences = ()

    @property
    def smoothing(self) -> Smoothing | None:
        """The randomized smoothing defence, if `defences` contains it."""
        return next((defence for defence in self.defences if isinstance(defence, Smoothing)), None)

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        """Override the check of `ModelSettings`: a target has a device, and may be an ONNX file."""
        if self.build_spec().scheme != "onnx":
            choose_device(self.device)
            check_model(self.build_spec())
        elif self.device in ("auto", "cpu"):
            check_onnx_model(self.build_spec())
        else:
            raise InputError(
                f'device {self.device!r}: {self.model} runs on the CPU only; set device = "cpu"'
            )
        return self

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        shorter_edge = min(self.resize) if isinstance(self.resize, tuple) else self.resize
        if self.crop and shorter_edge and self.crop > shorter_edge:
            raise ValueError(f"crop ({self.crop}) cannot be larger than resize ({shorter_edge})")
        if not shorter_edge and self.interpolation != "bilinear":
            raise ValueError(
                f"interpolation {self.interpolation!r} applies to resize, which is not set"
            )
        return self

    @model_validator(mode="after")
    def _validate_smoothing_sigma(self) -> Self:
        checkpoint = CHECKPOINTS.get(self.model.removeprefix("folder:"))
        training_sigma = checkpoint.noise_sigma if checkpoint else None
        if training_sigma and self.smoothing and self.smoothing.sigma != training_sigma:
            raise ValueError(
                f"{self.model} was trained for smoothing with sigma = {training_sigma:g}, "
                f"but sigma is {self.smoothing.sigma:g}"
            )
        return self


class LocalClassifier(Adapter[LocalSettings]):
    """A classifier on this machine: a timm, transformers, ONNX or custom model."""

    settings_type = LocalSettings
    deterministic = True

    def connect(self, secrets: Secrets) -> TargetFacts:
        spec = self.settings.build_spec()
        is_onnx = spec.scheme == "onnx"
        self._device = choose_device("cpu" if is_onnx else self.settings.device)
        model = load_onnx_model(spec) if is_onnx else load_model(spec)
        self._model = model if self._device.type == "cpu" else deepcopy(model).to(self._device)
        # If the model has no fixed input size, `ask` reduces this to suit the images.
        batch_size = choose_batch_size(self._device, model.size or 1)
        # One smoothed image takes many forward passes, so a larger batch would delay cancellation.
        self.batch_size = 1 if self.settings.smoothing else batch_size
        return TargetFacts(model.classes, model.fingerprint)

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        inputs = map_in_threads(self._decode_image, images)
        if self.settings.defences:
            # A custom defence may keep state or use the global random number generator.
            is_thread_safe = all(defence.name in DEFENCES for defence in self.settings.defences)
            apply_to_all = map_in_threads if is_thread_safe else map
            inputs = list(apply_to_all(self._apply_preprocessors, inputs))
        if smoothing := self.settings.smoothing:
            return [self._classify_with_smoothing(smoothing, image) for image in inputs]
        groups = groupby(inputs, key=lambda image: image.shape)
        return [response for _, group in groups for response in self._classify_images(list(group))]

    def close(self) -> None:
        vars(self).pop("_model", None)

    def _decode_image(self, png: bytes) -> Tensor:
        """Decode `png` to a uint8 tensor (3, height, width), and apply `resize` and `crop`.

        The geometry matches torchvision's Resize and CenterCrop, which take seconds to import.
        """
        image: Image.Image = Image.open(BytesIO(png))
        image = image if image.mode == "RGB" else image.convert("RGB")  # `convert` always copies
        if size := self.settings.resize:
            if isinstance(size, int):
                shorter_edge = min(image.size)
                size = (size * image.height // shorter_edge, size * image.width // shorter_edge)
            image = image.resize(size[::-1], Image.Resampling[self.settings.interpolation.upper()])
        if crop_size := self.settings.crop:
            left, top = (round((length - crop_size) / 2) for length in image.size)
            image = image.crop((left, top, left + crop_size, top + crop_size))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def _apply_preprocessors(self, uint8_image: Tensor) -> Tensor:
        # With NumPy, because torch would start its own thread pool in every worker thread.
        image = torch.from_numpy(uint8_image.numpy() / np.float32(255))
        for defence in self.settings.defences:
            if isinstance(defence, Preprocessor):
                image = defence.apply(image)
        return image

    def _classify_images(self, images: list[Tensor]) -> list[Answer]:
        """Classify images of equal shape, halving `batch_size` whenever memory runs out."""
        input_size = self._model.size or max(images[0].shape[1:])
        self.batch_size = min(self.batch_size, choose_batch_size(self._device, input_size))
        responses: list[Answer] = []
        while batch := images[len(responses) : len(responses) + self.batch_size]:
            try:
                responses += self._select_top_classes(
                    self._compute_logits(self._stack_images(batch))
                )
            except RuntimeError as error:
                if len(batch) == 1 or "out of memory" not in str(error):
                    raise
                self.batch_size = len(batch) // 2
        return responses

    def _stack_images(self, images: list[Tensor]) -> Tensor:
        """Build a contiguous batch on the device, with values in [0, 1].

        Undefended images stay uint8 and channels-last on the host, where stacking them is then
        a plain copy of a quarter of the bytes.
        """
        batch = torch.stack([image.permute(1, 2, 0) for image in images]).to(self._device)
        batch = batch.permute(0, 3, 1, 2).contiguous()
        # A tensor divisor: CUDA multiplies by a scalar's reciprocal, which rounds differently.
        return batch / batch.new_tensor(255) if batch.dtype == torch.uint8 else batch

    def _compute_logits(self, images: Tensor) -> Tensor:
        with use_float32_inference(self._device):
            logits: Tensor = self._model(images.to(self._device))
        return logits.cpu()

    def _select_top_classes(self, logits: Tensor) -> list[Answer]:
        class_indices = logits.argmax(1)
        scores = logits.softmax(1).gather(1, class_indices[:, None])[:, 0]
        return [
            self._build_response(class_index, score) if is_finite else _NON_FINITE_RESPONSE
            for class_index, score, is_finite in zip(
                class_indices.tolist(),
                scores.tolist(),
                logits.isfinite().all(1).tolist(),
                strict=True,
            )
        ]

    def _classify_with_smoothing(self, smoothing: Smoothing, image: Tensor) -> Answer:
        if input_size := self._model.size:
            # Resizing after adding the noise would reduce its variance.
            image = resize_images(image[None], (input_size, input_size))[0]
        try:
            prediction = smoothing.predict_class(self._compute_logits, image)
        except NonFiniteOutputError:
            return _NON_FINITE_RESPONSE
        if prediction is None:
            return Answer(Status.ABSTAINED, detail="the top class's vote lead is not significant")
        return self._build_response(*prediction)

    def _build_response(self, class_index: int, score: float) -> Answer:
        name = self._model.classes.names[class_index]
        return Answer(labels=(Label(name, str(class_index), score),))
