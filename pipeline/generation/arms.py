"""Building an audit's arms: loading the surrogates and resolving each image's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sea_eval.attackers.validation import UNKNOWN_CLASS
from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit, get_noise_arm_names
from sea_eval.pipeline.data.dataset import Sample
from sea_eval.pipeline.data.external_images import find_external_images
from sea_eval.pipeline.generation.label_validation import get_class_name, resolve_labels
from sea_eval.pipeline.generation.worker import AttackSpec
from sea_eval.pipeline.storage import cache_keys
from sea_eval.pipeline.storage.manifest import Arm
from sea_eval.zoo.classes import ClassList, load_imagenet_classes
from sea_eval.zoo.classifier import Classifier
from sea_eval.zoo.models import load_model


@dataclass(frozen=True)
class CraftedArm:
    """An attack arm that sea-eval crafts. The sequences are indexed by image ID."""

    arm: Arm
    spec: AttackSpec
    classes: ClassList  # of the surrogates
    labels: Sequence[int]  # UNKNOWN_CLASS where the surrogates' prediction is used
    target_classes: Sequence[int]  # UNKNOWN_CLASS where untargeted or random


@dataclass
class Arms:
    """An audit's arms, grouped by how their images are generated."""

    ground_truth: list[str | None]  # each image's label, as a class name
    crafted: list[CraftedArm] = field(default_factory=list)
    external: list[tuple[Arm, list[Path]]] = field(default_factory=list)  # with each image's file
    noise: list[Arm] = field(default_factory=list)
    ordered: list[Arm] = field(default_factory=list)  # the attacks as configured, then the noise
    notes: list[str] = field(default_factory=list)


def load_arms(audit: Audit, samples: Sequence[Sample]) -> Arms:
    """Load the surrogates of every attack and build all arms.

    Raises:
        InputError: A model cannot be loaded, an external image is missing, or the labels or the
            target classes do not match the surrogates' classes.
    """
    external_paths = {
        attack.name: find_external_images(attack.images, samples, audit.data)
        for attack in audit.attacks
        if attack.images
    }
    pools = {attack.name: _load_pool(attack) for attack in audit.attacks if not attack.images}
    label_classes = next(iter(pools.values()))[0].classes if pools else load_imagenet_classes()
    arms = Arms([get_class_name(sample.label, label_classes, sample) for sample in samples])
    controls = get_noise_arm_names(audit)
    labels: dict[ClassList, list[int] | None] = {}
    for attack in audit.attacks:
        pool = pools.get(attack.name, [])
        arm = _build_attack_arm(attack, pool, controls[attack.settings.epsilon])
        arms.ordered.append(arm)
        if attack.images:
            arms.external.append((arm, external_paths[attack.name]))
            continue
        classes = pool[0].classes
        if classes not in labels:
            labels[classes] = resolve_labels(samples, arms.ground_truth, pool, audit.data)
        spec = AttackSpec(
            tuple(surrogate.build_spec() for surrogate in attack.surrogates),
            tuple(model.fingerprint for model in pool),
            attack.settings,
            attack.device,
            attack.batch_size,
            audit.directory,
        )
        target_classes = _resolve_target_classes(attack, samples, label_classes, classes)
        arm_labels = labels[classes] or [UNKNOWN_CLASS] * len(samples)
        arms.crafted.append(CraftedArm(arm, spec, classes, arm_labels, target_classes))
    if None in labels.values():
        arms.notes.append(
            "The labels are not all classes of the surrogates, so the attack starts from the"
            " surrogates' own prediction for each image."
        )
    arms.noise = [
        Arm(name, "noise", epsilon, cache_keys.build_noise_arm_key(epsilon, audit.seed))
        for epsilon, name in controls.items()
    ]
    arms.ordered += arms.noise
    return arms


def _load_pool(attack: AttackConfig) -> list[Classifier]:
    first, *others = pool = [load_model(surrogate.build_spec()) for surrogate in attack.surrogates]
    for other in others:
        if other.classes != first.classes:
            raise InputError(
                f"attack {attack.name!r}: the surrogates {first.name} and {other.name} differ in"
                f" their classes ({len(first.classes)} and {len(other.classes)}); all surrogates"
                " must have the same classes in the same order"
            )
    return pool


def _build_attack_arm(attack: AttackConfig, pool: list[Classifier], control: str) -> Arm:
    name, settings = attack.name, attack.settings
    key = (
        cache_keys.build_external_arm_key(name)
        if attack.images
        else cache_keys.build_attack_arm_key(attack, pool)
    )
    surrogates = [(model.name, model.fingerprint) for model in pool]
    return Arm(name, "attack", settings.epsilon, key, control, settings.targeted, surrogates)


def _resolve_target_classes(
    attack: AttackConfig, samples: Sequence[Sample], label_classes: ClassList, classes: ClassList
) -> list[int]:
    """Return each image's target class as an index into `classes`, or UNKNOWN_CLASS.

    `label_classes` is the class list that the label file's integers refer to.
    """
    is_in_label_file = all(sample.target_class is not None for sample in samples)
    source = attack.target_class or ("labels" if is_in_label_file else "random")
    if not attack.settings.targeted or source == "random":
        return [UNKNOWN_CLASS] * len(samples)
    if source == "labels" and not is_in_label_file:
        raise InputError(
            f'attack {attack.name!r}: target_class = "labels" needs a target class for every image'
            " in the label file"
        )
    indices = []
    for sample in samples:
        name = str(
            get_class_name(sample.target_class, label_classes, sample)
            if source == "labels"
            else source
        )
        if (index := classes.find_index(name)) is None:
            choices = map(classes.get_unique_name, range(len(classes)))
            error = create_unknown_name_error("target_class", name, choices)
            raise InputError(f"attack {attack.name!r}: {error}")
        indices.append(index)
    return indices
