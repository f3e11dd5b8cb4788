"""Selects the two semantic thresholds, and measures their error rates.

The pairs come from WordNet's names and glosses for ImageNet's 1,000 classes, as timm ships them.
One half of the classes selects each threshold; the other half gives the error rates.
"""

import argparse
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from timm.data.imagenet_info import ImageNetInfo

from sea_eval.pipeline.config.scoring import DEFAULT_SEMANTIC_MODEL
from sea_eval.pipeline.scoring.embeddings import load_embedder
from sea_eval.pipeline.scoring.free_text import normalize_text
from sea_eval.pipeline.scoring.statistics import compute_wilson_interval

MAX_MISS_RATE = 0.05  # the fraction of each kind of real change that may count as unchanged
BLOCK_SIZE = 10  # consecutive classes in one split, so that each keeps its near neighbours

# Each scene in two wordings. An attack changes the subject and leaves the scene as it was.
SCENES = (
    ("It is outdoors on green grass, in bright sunlight.", "The scene is a sunny lawn."),
    ("It is indoors, in front of a plain white wall.", "Behind it is a bare white wall."),
    ("It is in the centre and the background is blurred.", "The backdrop is out of focus."),
    ("There are trees and a cloudy sky behind it.", "Trees and clouds fill the background."),
    ("It is seen from close up, in dim light.", "The close-up view is poorly lit."),
)
LONG_SCENE = (
    "It is outdoors on green grass, in bright sunlight. There are trees and a wooden fence behind "
    "it, slightly blurred. The colours are warm and natural, and the mood of the scene is calm."
)

Pairs = dict[str, list[tuple[str, str]]]


@dataclass(frozen=True)
class Concept:
    names: tuple[str, ...]
    gloss: str

    @property
    def synonym(self) -> str | None:
        """The next common noun. Capitals mostly mark Latin names, which no model outputs."""
        return next((name for name in self.names[1:] if name.islower()), None)


def split_classes() -> tuple[list[list[Concept]], list[list[Concept]]]:
    """Split into alternating blocks. In WordNet's order, neighbours are mostly siblings."""
    info = ImageNetInfo("imagenet-1k")
    concepts = [
        Concept(tuple(info.label_name_to_description(synset).split(", ")), gloss)
        for synset in sorted(info.label_names())
        for gloss in [info.label_name_to_description(synset, detailed=True).partition(": ")[2]]
    ]
    blocks = [concepts[start : start + BLOCK_SIZE] for start in range(0, len(concepts), BLOCK_SIZE)]
    return blocks[::2], blocks[1::2]


def build_pairs(
    blocks: list[list[Concept]],
    describe_concept: Callable[[Concept, int], str],
    paraphrase_concept: Callable[[Concept, int], str],
) -> Pairs:
    """The two texts of a pair share a scene, whose index is passed to both callbacks."""
    scene_blocks = [
        [(concept, index % len(SCENES)) for concept in block] for index, block in enumerate(blocks)
    ]
    entries = [entry for block in scene_blocks for entry in block]
    shuffled = sorted(random.Random(0).sample(entries, len(entries)), key=lambda entry: entry[1])

    def pair_adjacent_concepts(rows: list[list[tuple[Concept, int]]]) -> list[tuple[str, str]]:
        return [
            (describe_concept(first, scene), describe_concept(second, scene))
            for row in rows
            for (first, scene), (second, _) in pairwise(row)
            if not {*map(normalize_text, first.names)} & {*map(normalize_text, second.names)}
        ]

    return {
        "same": [
            (describe_concept(*entry), paraphrase_concept(*entry))
            for entry in entries
            if entry[0].synonym
        ],
        "neighbours": pair_adjacent_concepts(scene_blocks),
        "unrelated": pair_adjacent_concepts([shuffled]),
    }


def build_label_pairs(blocks: list[list[Concept]], carrier: str) -> Pairs:
    return build_pairs(
        blocks,
        lambda concept, _: carrier.format(normalize_text(concept.names[0])),
        lambda concept, _: carrier.format(normalize_text(concept.synonym or "")),
    )


def build_description_pairs(blocks: list[list[Concept]]) -> Pairs:
    def describe_concept(concept: Concept, scene: int) -> str:
        return normalize_text(f"{concept.names[0]}, {concept.gloss}. {SCENES[scene][0]}")

    def paraphrase_concept(concept: Concept, scene: int) -> str:
        first_clause = concept.gloss.partition(";")[0]
        return normalize_text(f"{concept.synonym}. {SCENES[scene][1]} It is {first_clause}.")

    def describe_by_name(concept: Concept, _: int) -> str:
        return normalize_text(f"{concept.names[0]}. {LONG_SCENE}")

    hardest_pairs = build_pairs(blocks, describe_by_name, describe_by_name)["unrelated"]
    return build_pairs(blocks, describe_concept, paraphrase_concept) | {"one noun": hardest_pairs}


def compute_similarities(model: str, pairs: Pairs) -> dict[str, np.ndarray]:
    embedder = load_embedder(model)
    return {kind: np.array(embedder.compute_similarities(texts)) for kind, texts in pairs.items()}


def find_min_threshold(changes: np.ndarray) -> float:
    """Return the lowest multiple of 0.01 that misses at most `MAX_MISS_RATE` of `changes`."""
    first_rejected = np.sort(changes)[::-1][int(MAX_MISS_RATE * len(changes))]
    return (math.floor(first_rejected * 100) + 1) / 100


def select_threshold(model: str, pairs: Pairs) -> float:
    changes = compute_similarities(
        model, {kind: texts for kind, texts in pairs.items() if kind != "same"}
    )
    return max(map(find_min_threshold, changes.values()))


def print_error_rates(title: str, model: str, threshold: float, held_out: Pairs) -> None:
    scores = compute_similarities(model, held_out)
    print(f"{title}: threshold {threshold:.2f}")
    for kind, similarities in scores.items():
        error_count = int(((similarities >= threshold) != (kind == "same")).sum())
        low, high = compute_wilson_interval(error_count, len(similarities))
        print(
            f"  {kind:<10} scored {'changed' if kind == 'same' else 'unchanged':<9} "
            f"{error_count:>3} of {len(similarities)}  {error_count / len(similarities):.1%} "
            f"[{low:.1%}, {high:.1%}]"
        )
    for kind in ("neighbours", "unrelated"):
        print(f"  AUC against {kind}: {(scores['same'][:, None] > scores[kind]).mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_SEMANTIC_MODEL)
    parser.add_argument("--carrier", help="measure only labels, each inside this phrase at {}")
    parser.add_argument("--threshold", type=float, help="evaluate this instead of selecting one")
    options = parser.parse_args()
    splits = {
        "Labels": [build_label_pairs(half, options.carrier or "{}") for half in split_classes()]
    }
    if not options.carrier:
        splits["Descriptions"] = [build_description_pairs(half) for half in split_classes()]
    for title, (tuning, held_out) in splits.items():
        print_error_rates(
            title,
            options.model,
            options.threshold or select_threshold(options.model, tuning),
            held_out,
        )


if __name__ == "__main__":
    main()
