"""The public attack: validates its inputs and runs the attack loop one batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sea_eval.attackers.options import Count, validate_value
from sea_eval.attackers.prepare import PreparedModel, iter_tensors, prepare_model
from sea_eval.attackers.recipes import DEFAULT_RECIPE, resolve
from sea_eval.attackers.rng import compute_image_key, derive_seed
from sea_eval.attackers.run import Run
from sea_eval.attackers.runtime import devices
from sea_eval.attackers.settings import AttackSettings
from sea_eval.attackers.validation import (
    UNKNOWN_CLASS,
    ClassIndices,
    convert_to_class_indices,
    convert_to_uint8,
    validate_matching_classes,
    validate_surrogates,
)
from sea_eval.errors import InputError
from sea_eval.zoo.devices import choose_device


class Attack:
    """Crafts adversarial images on a pool of surrogate models.

    Args:
        surrogates: Modules that map images in [0, 1], shape (N, 3, H, W), to logits of shape
            (N, classes). All must have the same classes in the same order. They are not modified.
        settings: The attack settings, a recipe name, or None for the default recipe.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        batch_size: Images crafted at once, or None for the device's default. It is halved after
            each out-of-memory error.

    Attributes:
        settings: The `ResolvedSettings` for this pool.
        device: The device that the attack runs on.

    Raises:
        InputError: An argument is invalid, or `device` is not available.
    """

    def __init__(
        self,
        surrogates: Sequence[nn.Module],
        settings: AttackSettings | str | None = None,
        *,
        device: str | torch.device = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.surrogates = validate_surrogates(surrogates)
        if not isinstance(settings, AttackSettings):
            settings = resolve(settings or DEFAULT_RECIPE, {})
        self.settings = settings.resolve_for_pool(len(self.surrogates))
        self.device = choose_device(device)
        self.batch_size: int | None = validate_value("batch_size", batch_size, Count | None)
        self._max_weight_count = max(
            sum(map(Tensor.numel, iter_tensors(model))) for model in self.surrogates
        )
        dtypes = {tensor.dtype for model in self.surrogates for tensor in iter_tensors(model)}
        use_float64 = (
            torch.float64 in dtypes and torch.float32 not in dtypes and self.device.type != "mps"
        )
        self._dtype = torch.float64 if use_float64 else torch.float32
        self._use_half = (
            self.settings.precision == "auto"
            and not use_float64
            and devices.has_fast_half_precision(self.device)
        )
        self._prepared_pools: dict[bool, list[PreparedModel]] = {}  # by `_use_half`; filled lazily

    # Evaluation code often calls the public methods from within `no_grad` or `inference_mode`.
    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(
        self,
        images: Tensor,
        labels: ClassIndices = None,
        targets: ClassIndices = None,
        *,
        on_step: Callable[[float], None] | None = None,
        observer: Callable[[Run], None] | None = None,
    ) -> Tensor:
        """Craft adversarial images.

        Args:
            images: Shape (N, 3, H, W); uint8, or floating point in [0, 1].
            labels: Class indices of shape (N,), or one index for all images. A missing label
                (None, or -1 for one image) is replaced by the result of `predict`.
            targets: Target classes of a targeted attack, in the same form. A missing target is
                sampled by `choose_targets`.
            on_step: Called after every step with the fractional number of completed images.
                It may raise an exception to cancel the attack.
            observer: Called with the batch's `Run` at the start of every step.

        Returns:
            Images with the shape, dtype and device of `images`, quantized to 8 bits and within
            `epsilon` of the quantized input.

        Raises:
            InputError: An argument is invalid, a surrogate does not return logits or a finite
                gradient, or a single image does not fit in memory.
        """
        uint8_images = convert_to_uint8(images)
        if targets is not None and not self.settings.targeted:
            raise InputError(
                "targets was passed to an untargeted attack; set targeted = true or omit targets"
            )
        if not len(uint8_images):
            return images.detach().clone()
        if self.settings.targeted:
            classes = self.choose_targets(uint8_images, labels, targets)
        else:
            classes = self._resolve_labels(uint8_images, labels)
        crafted = self._craft_images(uint8_images, classes, on_step, observer)
        if images.dtype == torch.uint8:
            return crafted
        return (crafted.to(torch.promote_types(images.dtype, torch.float32)) / 255).to(images.dtype)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Predict each image's class as the highest mean logit over the whole pool.

        Args:
            images: Shape (N, 3, H, W); uint8, or floating point in [0, 1].

        Returns:
            Class indices of shape (N,), on the device of `images`.

        Raises:
            InputError: `images` is invalid, or a surrogate cannot be prepared.
        """
        uint8_images = convert_to_uint8(images)
        classes: list[int] = []

        def predict_batch(indices: list[int]) -> None:
            clean = self._convert_to_inputs(uint8_images[indices])
            pool = self._prepare_pool(uint8_images)
            with torch.no_grad():
                logits = torch.stack([model.load_on_device()(clean) for model in pool])
            classes.extend(logits.mean(0).argmax(1).tolist())

        self._process_batches(uint8_images, list(range(len(uint8_images))), predict_batch)
        return torch.tensor(classes, dtype=torch.long, device=images.device)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def choose_targets(
        self, images: Tensor, labels: ClassIndices = None, targets: ClassIndices = None
    ) -> Tensor:
        """Return the target classes that a targeted attack uses for `images`.

        Args:
            images: Shape (N, 3, H, W); uint8, or floating point in [0, 1].
            labels: Class indices, as in `__call__`.
            targets: Target classes, as in `__call__`. A missing target is sampled from the seed
                and the image content, and never equals the image's label.

        Returns:
            Class indices of shape (N,), on the device of `images`.

        Raises:
            InputError: An argument has an invalid shape, dtype or value.
        """
        uint8_images = convert_to_uint8(images)
        class_count = self._prepare_pool(uint8_images)[0].class_count
        targets = convert_to_class_indices("targets", targets, len(images), class_count)
        labels = convert_to_class_indices("labels", labels, len(images), class_count)
        if missing := (targets == UNKNOWN_CLASS).nonzero()[:, 0].tolist():
            seeds = [
                derive_seed(self.settings.seed, compute_image_key(uint8_images[index]), "aim")
                for index in missing
            ]
            offsets = torch.tensor([1 + seed % (class_count - 1) for seed in seeds])
            source_classes = self._resolve_labels(uint8_images[missing], labels[missing])
            targets[missing] = (source_classes + offsets) % class_count
        return targets.to(images.device)

    def get_batch_size(self, image_size: int) -> int:
        """Return the number of images crafted at once.

        Args:
            image_size: The larger of the images' height and width. It applies only to surrogates
                that declare no input size.
        """
        input_sizes = (getattr(model, "size", None) for model in self.surrogates)
        max_input_size = max(size if isinstance(size, int) else image_size for size in input_sizes)
        use_half = self._use_half and all(
            model.use_half for model in self._prepared_pools.get(True, ())
        )
        return self.batch_size or devices.choose_batch_size(
            self.device, max_input_size, self.settings.per_step, self._max_weight_count, use_half
        )

    def _resolve_labels(self, uint8_images: Tensor, labels: ClassIndices) -> Tensor:
        """Validate `labels`, and replace missing ones with the pool's predictions."""
        class_count = self._prepare_pool(uint8_images)[0].class_count
        labels = convert_to_class_indices("labels", labels, len(uint8_images), class_count)
        if missing := (labels == UNKNOWN_CLASS).nonzero()[:, 0].tolist():
            labels[missing] = self.predict(uint8_images[missing]).cpu()
        return labels

    def _craft_images(
        self,
        uint8_images: Tensor,
        classes: Tensor,
        on_step: Callable[[float], None] | None,
        observer: Callable[[Run], None] | None,
    ) -> Tensor:
        """Attack all images. A batch contains only images that share a model schedule."""
        settings, crafted = self.settings, torch.empty_like(uint8_images)
        image_keys = [compute_image_key(image) for image in uint8_images]
        selection = settings.build_components().selection
        group_count = selection.count_groups(len(self.surrogates), settings.per_step)
        groups = [derive_seed(settings.seed, key, "group") % group_count for key in image_keys]
        completed_count, progress = 0, 0.0

        def craft_batch(indices: list[int]) -> None:
            nonlocal completed_count, progress
            run = Run(
                settings,
                settings.build_components(),
                self._prepare_pool(uint8_images),
                self._convert_to_inputs(uint8_images[indices]),
                classes[indices].to(self.device),
                [image_keys[index] for index in indices],
            )
            for completed_steps in run.iterate_steps(groups[indices[0]], observer):
                # Progress must not decrease when a batch is retried.
                progress = max(
                    progress, completed_count + len(indices) * completed_steps / settings.steps
                )
                if on_step:
                    on_step(progress)
            if run.momentum.isfinite().all():
                crafted[indices] = (run.images * 255).round().to(crafted)
                completed_count += len(indices)
            elif self._use_half:
                self._use_half = False  # float16 overflowed: retry in float32
                craft_batch(indices)
            else:
                raise InputError(
                    f"a surrogate's gradient is not finite in {self._dtype};"
                    " check the surrogates' weights for NaN or infinite values"
                )

        for group in sorted(set(groups)):
            indices = [index for index, image_group in enumerate(groups) if image_group == group]
            self._process_batches(uint8_images, indices, craft_batch)
        return crafted

    def _process_batches(
        self, uint8_images: Tensor, indices: list[int], process_batch: Callable[[list[int]], None]
    ) -> None:
        """Call `process_batch` on batches of `indices`, halving the batch when out of memory."""
        while batch := indices[: self.get_batch_size(max(uint8_images.shape[2:]))]:
            try:
                process_batch(batch)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise InputError(
                        f"a single image does not fit in the memory of device {self.device} with"
                        f" per_step = {self.settings.per_step}; lower per_step or choose smaller"
                        " surrogates"
                    ) from error
                self.batch_size = len(batch) // 2
            else:
                indices = indices[len(batch) :]

    def _convert_to_inputs(self, uint8_images: Tensor) -> Tensor:
        """Convert to contiguous floating-point images in [0, 1] on the attack's device."""
        on_device = uint8_images.to(self.device)
        return on_device.to(self._dtype, memory_format=torch.contiguous_format) / 255

    def _choose_execution(self, model: PreparedModel) -> PreparedModel:
        """Return `model` set to run as a static graph, where that is faster and equivalent."""
        if model.is_offloaded or not model.is_optimized or self.settings.list_eager_components():
            return model
        if self.settings.compile:
            return replace(model, execution="compiled")
        is_fused = self.device.type in devices.FUSION_DEVICE_TYPES
        return replace(model, execution="fused") if is_fused else model

    def _prepare_pool(self, uint8_images: Tensor) -> list[PreparedModel]:
        """Return the prepared surrogates for the current precision, preparing them on first use."""

        def prepare_surrogates(indices: list[int]) -> None:
            example_inputs = self._convert_to_inputs(uint8_images[:1])
            pool = [
                prepare_model(model, example_inputs, self._use_half) for model in self.surrogates
            ]
            validate_matching_classes(self.surrogates, [model.class_count for model in pool])
            self._prepared_pools[self._use_half] = list(map(self._choose_execution, pool))

        if self._use_half not in self._prepared_pools:
            # As a batch of one image, so that running out of memory raises InputError.
            self._process_batches(uint8_images, [0], prepare_surrogates)
        return self._prepared_pools[self._use_half]
