"""Select and encode the example images of the HTML report."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
from PIL import Image

from sea_eval.concurrency import map_in_threads
from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.reporting.image_quality import load_image_pair
from sea_eval.pipeline.scoring.formatting import format_subject
from sea_eval.pipeline.scoring.metrics import METRICS, select_judged_metric
from sea_eval.pipeline.scoring.outcomes import Outcome, iter_outcomes
from sea_eval.pipeline.scoring.predictions import Prediction, TargetPrompt, list_target_prompts
from sea_eval.pipeline.storage.run_directory import StoredRun

MAX_CARDS = 40  # keeps the report under 15 MB for any number of images
MAX_THUMBNAIL_PIXELS = 224  # per side
MAX_RESPONSE_CHARACTERS = 400


@dataclass(frozen=True)
class CardResponse:
    """The responses of one target prompt to the clean and adversarial images of a card."""

    target: str
    heading: str
    category: str  # "changed", "unchanged" or "missing"
    clean_text: str
    adversarial_text: str


@dataclass(frozen=True)
class Card:
    """One image under one attack."""

    name: str
    label: str | None
    arm: str
    thumbnails: list[str]  # data URLs of the clean image, the adversarial image and the difference
    difference_gain: float
    responses: list[CardResponse]


class Gallery:
    """Collects examples of each category for each target and attack while a run is scored."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        # Image IDs and arms, by target, arm and category.
        self._examples: dict[tuple[str, str, str], list[tuple[int, str]]] = defaultdict(list)

    def add_outcome(self, target_prompt: TargetPrompt, outcome: Outcome) -> None:
        """Record `outcome` as a candidate example. This is a listener for `score_run`."""
        for arm in self._run.manifest.attacks if outcome.is_judged else ():
            category = _categorize_outcome(target_prompt, outcome, arm.name)
            examples = self._examples[target_prompt.target.name, arm.name, category]
            if arm.name in outcome.variants and len(examples) < MAX_CARDS:
                examples.append((outcome.image.id, arm.name))

    def build_cards(self) -> list[Card]:
        """Select up to `MAX_CARDS` examples round-robin, omitting those whose files changed."""
        interleaved = filter(None, chain.from_iterable(zip_longest(*self._examples.values())))
        selected = sorted(list(dict.fromkeys(interleaved))[:MAX_CARDS])
        shards = {range(image_id, image_id + 1) for image_id, _ in selected}
        manifest, outcomes_by_image = self._run.manifest, defaultdict(list)
        for target in manifest.targets:
            for target_prompt in list_target_prompts(target) if target.state != "skipped" else ():
                for outcome in iter_outcomes(
                    self._run, target_prompt, manifest.rules, shards=shards
                ):
                    outcomes_by_image[outcome.image.id].append((target_prompt, outcome))
        cards = map_in_threads(
            lambda example: self._build_card(example[1], outcomes_by_image[example[0]]), selected
        )
        return [card for card in cards if card]

    def _build_card(
        self, arm: str, image_outcomes: list[tuple[TargetPrompt, Outcome]]
    ) -> Card | None:
        image = image_outcomes[0][1].image
        if (pair := load_image_pair(self._run, image.id, image.file, arm)) is None:
            return None
        difference = pair[1].astype(np.int16) - pair[0]
        gain = 127 / max(1, int(np.abs(difference).max()))
        amplified = (128 + gain * difference).astype(np.uint8)
        responses = [
            CardResponse(
                target_prompt.target.name,
                format_subject(target_prompt.target.name, target_prompt.prompt_name),
                _categorize_outcome(target_prompt, outcome, arm),
                _format_prediction(outcome.predictions[CLEAN]),
                _format_prediction(outcome.predictions[arm]),
            )
            for target_prompt, outcome in image_outcomes
            if outcome.is_judged
        ]
        thumbnails = [_encode_thumbnail(pixels) for pixels in (*pair, amplified)]
        return Card(image.name, image.label, arm, thumbnails, gain, responses)


def _categorize_outcome(target_prompt: TargetPrompt, outcome: Outcome, arm: str) -> str:
    """Categorize by the judged metric if it compares with the clean prediction, else by label."""
    metric, successes = select_judged_metric(target_prompt), outcome.successes[arm]
    is_change_metric = metric in successes and METRICS[metric].reference == "clean"
    changed = successes[metric if is_change_metric else "label-change"]
    return {True: "changed", False: "unchanged", None: "missing"}[changed]


def _format_prediction(prediction: Prediction) -> str:
    prefix = f"({prediction.missing_reason}) " if prediction.missing_reason else ""
    return prefix + prediction.display_text[:MAX_RESPONSE_CHARACTERS]


def _encode_thumbnail(pixels: np.ndarray) -> str:
    """Encode a uint8 image of shape (H, W, 3) as a JPEG data URL."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((MAX_THUMBNAIL_PIXELS, MAX_THUMBNAIL_PIXELS))
    image.save(buffer, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
