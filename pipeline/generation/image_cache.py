"""Filling a run's image directories: each file is kept, linked from another run, or generated.

Each image is one task on a thread pool. Pillow, NumPy, the compressor and the hash functions all
release the GIL, so this work scales over the cores and can overlap with crafting.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sea_eval.concurrency import map_in_threads
from sea_eval.errors import InputError
from sea_eval.files import hash_file
from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.data.dataset import Sample
from sea_eval.pipeline.data.images import (
    Pixels,
    UnreadableImageError,
    decode_png,
    encode_png,
    read_image,
)
from sea_eval.pipeline.generation.arms import Arms, CraftedArm
from sea_eval.pipeline.generation.worker import AttackJob, AttackResult, add_sign_noise
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.storage.atomic_io import link_file
from sea_eval.pipeline.storage.cache_keys import (
    build_clean_image_key,
    build_variant_key,
)
from sea_eval.pipeline.storage.database import ImageRow, ImageVariantRow
from sea_eval.pipeline.storage.manifest import Arm
from sea_eval.pipeline.storage.run_directory import StoredRun

_StoredVariants = dict[tuple[int, str], ImageVariantRow]  # by image ID and arm


class ImageRequest(NamedTuple):
    """A required variant of an image."""

    image: ImageRow
    arm: str
    cache_key: str


class PendingJob(NamedTuple):
    """An attack job, with the request that each of its images fulfills."""

    arm: CraftedArm
    requests: list[ImageRequest]
    job: AttackJob


class _LoadedImage(NamedTuple):
    """The result of one image's task. It is empty for an unreadable image."""

    variants: list[ImageVariantRow]  # those with a valid file
    pixels: Pixels | None  # of the clean image, if they were decoded
    cache_misses: dict[str, tuple[ImageRequest, Pixels]]  # by arm


class ImageCache:
    """Creates the PNG files of a run, and their rows in its database.

    One thread may load a shard while another saves an earlier one.

    Args:
        run: The writable run.
        audit: The audit.
        samples: The source images, indexed by image ID.
        arms: The audit's arms.
        source_runs: Other runs, searched in order for files to reuse.
        progress: Receives the step `prepare`.
    """

    def __init__(
        self,
        run: StoredRun,
        audit: Audit,
        samples: Sequence[Sample],
        arms: Arms,
        source_runs: Sequence[StoredRun],
        progress: Progress,
    ) -> None:
        self._run, self._audit, self._samples, self._arms = run, audit, samples, arms
        self._source_runs, self._progress, self._prepared_count = source_runs, progress, 0
        self._max_job_sizes: Counter[str] = Counter()  # by arm
        self._peak_memory_mb: dict[str, float] = {}  # by arm
        for arm in (CLEAN, *(arm.name for arm in arms.ordered)):
            run.get_image_path(arm, "").mkdir(parents=True, exist_ok=True)

    def prepare_clean_images(self) -> None:
        """Save the clean arm of all images in advance. Otherwise `load_shard` does so lazily."""
        for image_ids in self._run.database.iter_shards(32):
            self._load_images(image_ids, self._load_clean_image)

    def load_shard(self, image_ids: range) -> list[PendingJob]:
        """Save all variants of `image_ids` that need no crafting.

        Returns:
            One job for each crafted arm that has cache misses among `image_ids`.

        Raises:
            InputError: An external image cannot be read.
        """
        misses = [image.cache_misses for image in self._load_images(image_ids, self._load_variants)]
        return [
            self._build_job(arm, arm_misses)
            for arm in self._arms.crafted
            if (arm_misses := [miss[arm.arm.name] for miss in misses if arm.arm.name in miss])
        ]

    def save_shard(self, jobs: Sequence[PendingJob], results: Sequence[AttackResult]) -> None:
        """Save the crafted images. `results` has one entry for each of `jobs`.

        Raises:
            RuntimeError: An attack changed a pixel by more than its `epsilon`.
        """
        for (arm, requests, job), result in zip(jobs, results, strict=True):
            variants = map_in_threads(self._write_variant, requests, result.pixels, job.pixels)
            if (distance := max(variant.distance for variant in variants)) > arm.arm.epsilon:
                raise RuntimeError(
                    f"attack {job.arm!r} changed a pixel by {distance} levels, more than"
                    f" epsilon = {arm.arm.epsilon}"
                )
            peak_mb = max(self._peak_memory_mb.get(job.arm, 0), result.peak_memory_mb)
            self._peak_memory_mb[job.arm], targets = peak_mb, result.target_classes
            self._run.database.save_variants(
                variant._replace(
                    target_class=arm.classes.get_unique_name(targets[index]) if targets else None,
                    seconds=result.seconds / len(variants),
                    peak_memory_mb=peak_mb,
                )
                for index, variant in enumerate(variants)
            )

    def _load_images(
        self, image_ids: range, load: Callable[[_StoredVariants, ImageRow], _LoadedImage]
    ) -> list[_LoadedImage]:
        """Call `load` for each image in parallel, then save all rows in one transaction."""
        database = self._run.database
        images = map_in_threads(
            partial(load, database.get_variants(image_ids)), database.get_images(image_ids)
        )
        database.save_variants(variant for image in images for variant in image.variants)
        if image_ids.stop > self._prepared_count:
            self._prepared_count = image_ids.stop
            self._progress.report_progress("prepare", image_ids.stop, len(self._samples))
        return images

    def _load_clean_image(self, stored: _StoredVariants, image: ImageRow) -> _LoadedImage:
        """Restore or create the clean variant, or record why the image is unreadable."""
        data = self._audit.data
        request = ImageRequest(image, CLEAN, build_clean_image_key(image.sha256, data))
        variant, pixels = self._restore_variant(request, stored), None
        if variant is None:
            try:
                pixels = read_image(self._samples[image.id].path, data.size, data.fit)
            except UnreadableImageError as error:
                self._run.database.set_decoding_error(image.id, str(error))
                return _LoadedImage([], None, {})
            variant = self._write_variant(request, pixels)
        if image.problem:
            self._run.database.set_decoding_error(image.id, None)
        return _LoadedImage([variant], pixels, {})

    def _load_variants(self, stored: _StoredVariants, image: ImageRow) -> _LoadedImage:
        """Restore or create the variants that need no crafting, and list the cache misses."""
        loaded = self._load_clean_image(stored, image)
        if not loaded.variants:
            return loaded
        if (clean := loaded.pixels) is None:
            clean = decode_png(self._run.get_image_path(CLEAN, image.file).read_bytes())
        pixel_hash = hashlib.sha256(clean.tobytes()).hexdigest()

        def build_request(arm: Arm, *inputs: int | str) -> ImageRequest:
            return ImageRequest(image, arm.name, build_variant_key(arm.key, pixel_hash, *inputs))

        for arm in self._arms.noise:
            request = build_request(arm)
            loaded.variants.append(
                self._restore_variant(request, stored)
                or self._write_variant(
                    request, add_sign_noise(clean, arm.epsilon, self._audit.seed), clean
                )
            )
        for arm, paths in self._arms.external:
            request = build_request(arm, hash_file(paths[image.id]))
            loaded.variants.append(
                self._restore_variant(request, stored)
                or self._write_variant(request, self._read_external_image(paths[image.id]), clean)
            )
        for crafted in self._arms.crafted:
            request = build_request(
                crafted.arm, crafted.labels[image.id], crafted.target_classes[image.id]
            )
            if variant := self._restore_variant(request, stored):
                loaded.variants.append(variant)
            else:
                loaded.cache_misses[request.arm] = request, clean
        return loaded

    def _build_job(self, arm: CraftedArm, misses: list[tuple[ImageRequest, Pixels]]) -> PendingJob:
        name, requests = arm.arm.name, [request for request, _ in misses]
        job = AttackJob(
            name,
            arm.spec,
            np.stack([pixels for _, pixels in misses]),
            tuple(arm.labels[request.image.id] for request in requests),
            tuple(arm.target_classes[request.image.id] for request in requests),
            # A single arm peaks in its largest job. With several, the peak includes the other
            # arms' models, which are prepared later.
            measure_memory=len(self._arms.crafted) > 1 or len(misses) > self._max_job_sizes[name],
        )
        self._max_job_sizes[name] = max(self._max_job_sizes[name], len(misses))
        return PendingJob(arm, requests, job)

    def _read_external_image(self, path: Path) -> Pixels:
        try:
            return read_image(path, self._audit.data.size, self._audit.data.fit)
        except UnreadableImageError as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def _restore_variant(
        self, request: ImageRequest, stored: _StoredVariants
    ) -> ImageVariantRow | None:
        """Return the row of a valid file in this run, linking it from a source run if needed."""
        image, arm, cache_key = request
        variant, path = stored.get((image.id, arm)), self._run.get_image_path(arm, image.file)
        if variant and (variant.cache_key, variant.sha256) == (cache_key, hash_file(path)):
            return variant
        for source_run in self._source_runs:
            if match := source_run.database.find_variant(cache_key):
                variant, file_name = match
                if (
                    hash_file(source := source_run.get_image_path(variant.arm, file_name))
                    == variant.sha256
                ):
                    link_file(source, path)
                    return variant._replace(image_id=image.id, arm=arm, reused=True)
        return None

    def _write_variant(
        self, request: ImageRequest, pixels: Pixels, clean: Pixels | None = None
    ) -> ImageVariantRow:
        image, arm, cache_key = request
        distance = 0 if clean is None else int(np.abs(pixels.astype(np.int16) - clean).max())
        path, png = self._run.get_image_path(arm, image.file), encode_png(pixels)
        path.unlink(missing_ok=True)  # it may be a hard link to another run's file
        path.write_bytes(png)  # not atomic: readers detect truncation by the hash
        return ImageVariantRow(image.id, arm, cache_key, hashlib.sha256(png).hexdigest(), distance)
