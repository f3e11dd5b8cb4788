"""All cache keys, and the identity that must match for a run to resume.

Stored runs and baselines depend on these values, so they must not change between releases. The
fields of run format 1 are listed here and are always hashed. A later field is hashed only when it
differs from its default. That default must therefore reproduce the behavior from before the field
existed, and must never change. Plugins are hashed with all their fields and their source code.
"""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sea_eval import plugins
from sea_eval.attackers.settings import AttackSettings
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.evaluators.model_settings import ModelSettings
from sea_eval.files import hash_values
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.data.dataset import Sample
from sea_eval.pipeline.storage.manifest import TargetRecord
from sea_eval.zoo.classifier import Classifier

# Attack settings that affect only speed and rounding. No key or resume check includes them.
UNHASHED_ATTACK_FIELDS = {"compile"}

FORMAT_1_ATTACK_FIELDS = {
    *("per_step", "selection", "strategy", "techniques", "loss", "targeted"),
    *("epsilon", "steps", "step_size", "momentum", "seed", "precision"),
}
# The keys of `ModelSettings`, which correspond to the fields of `ModelSpec`.
FORMAT_1_MODEL_FIELDS = {"model", "weights", "classes", "size", "mean", "std", "model_folder"}
# By registry name. A new technique or strategy gets an entry with the fields of its first release.
FORMAT_1_COMPONENT_FIELDS: dict[str, tuple[str, ...]] = {
    "fgsm": (),
    "i-fgsm": (),
    "mi": (),
    "ni": (),
    "vt": ("copies", "radius"),
    "pgn": ("copies", "radius", "balance"),
    "di": ("probability", "ratio"),
    "ti": ("size",),
    "si": ("copies",),
    "ssa": ("copies", "noise", "spread"),
    "ghost": ("skip", "dropout"),
    "midway": ("share",),
    "sgm": ("factor",),
    "soft-relu": ("sharpness",),
    "view": ("resolution", "zoom", "shift"),
    "mean": (),
    "loss": (),
    "probability": (),
    "svre": ("rounds",),
    "adaea": ("beta", "threshold", "start_noise"),
    "smer": ("rounds", "rate", "weight_decay"),
    "cwa": ("reverse_step", "inner_step"),
}


def build_identity(
    audit: Audit, samples: Sequence[Sample], file_hashes: Sequence[str]
) -> dict[str, Any]:
    """Collect all settings and inputs that can change an image or a response, except weights.

    Args:
        audit: The audit.
        samples: The audited images.
        file_hashes: The SHA-256 of each sample's file.

    Returns:
        A JSON-compatible dict. Paths are relative to the audit's directory, so that it can move.
        It may contain credentials: store it only as a hash, or in a `Manifest`, which masks them.
    """
    attacks = {
        attack.name: {"surrogates": [_dump_model_settings(model) for model in attack.surrogates]}
        | attack.model_dump(mode="json", include={"target_class", "images"})
        | _dump_attack_settings(attack.settings)
        for attack in audit.attacks
    }
    targets = {
        target.name: _dump_model_settings(target, target.OPERATIONAL_KEYS)
        for target in audit.targets
    }
    for section in (*attacks.values(), *targets.values()):
        section["source"] = _hash_plugin_sources(section)
    data = audit.data.model_dump(include={"size", "fit"}) | {
        "images": hash_values([(sample.name, sample.file) for sample in samples], file_hashes),
        "labels": hash_values([(sample.label, sample.target_class) for sample in samples]),
    }
    text = json.dumps({"seed": audit.seed, "data": data, "attacks": attacks, "targets": targets})
    escaped_directory = json.dumps(f"{audit.directory}{os.sep}")[1:-1]
    return dict(json.loads(text.replace(escaped_directory, "")))


def build_attack_arm_key(attack: AttackConfig, pool: Sequence[Classifier]) -> str:
    """Build the key of a crafted arm. `pool` contains the loaded `attack.surrogates`."""
    models = [
        [
            *(model.name, model.fingerprint, model.size, model.mean.tolist(), model.std.tolist()),
            *sorted(_dump_model_settings(surrogate, FORMAT_1_MODEL_FIELDS).items()),
        ]
        for model, surrogate in zip(pool, attack.surrogates, strict=True)
    ]
    return hash_values(
        _dump_attack_settings(attack.settings),
        models,
        attack.target_class,
        _hash_plugin_sources(attack.model_dump()),
    )


def build_external_arm_key(attack_name: str) -> str:
    return hash_values("imported", attack_name)


def build_noise_arm_key(epsilon: int, seed: int) -> str:
    return hash_values("noise", epsilon, seed)


def build_clean_image_key(file_hash: str, data: DataConfig) -> str:
    return hash_values(file_hash, data.size, data.fit)


def build_variant_key(arm_key: str, pixel_hash: str, *inputs: int | str) -> str:
    """Build the key of an image's variant in an arm.

    Args:
        arm_key: The arm's key.
        pixel_hash: The SHA-256 of the clean image's pixels. Unlike the hash of its file, this does
            not depend on the PNG encoder.
        inputs: The label and the target class in a crafted arm, the file hash in an external arm,
            and nothing in a noise arm.
    """
    return hash_values(arm_key, pixel_hash, *inputs)


def build_cell_key(
    identity: Mapping[str, Any],
    targets: Sequence[TargetRecord],
    attack_name: str,
    weight_fingerprints: Sequence[str],
    batch_size: int | None,
) -> str:
    """Build the key of a study cell's results, which is independent of the audit's other attacks.

    Args:
        identity: The identity of an audit that contains the cell's attack.
        targets: The audit's targets, with the fingerprints of the local ones.
        attack_name: The attack's name in `identity`.
        weight_fingerprints: The fingerprints of the attack's surrogates.
        batch_size: The configured batch size, which affects the measured time.
    """
    fingerprints = {target.name: target.fingerprint for target in targets if not target.host}
    cell_identity = {**identity, "attacks": identity["attacks"][attack_name]}
    return hash_values(cell_identity, fingerprints, weight_fingerprints, batch_size)


def build_cell_group_key(cell_keys: Sequence[str], attack_names: Sequence[str]) -> str:
    """Build the directory name of the audit that runs a group of study cells."""
    return hash_values(cell_keys, attack_names)[:16]


def build_diversity_key(
    arm_key: str,
    labels: Sequence[int],
    target_classes: Sequence[int],
    file_hashes: Sequence[str],
    data: DataConfig,
) -> str:
    """Build the file stem of an arm's diversity measurement. The sequences are per image."""
    return hash_values(arm_key, labels, target_classes, file_hashes, data.size, data.fit)[:16]


def flatten_settings(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar in nested dicts and lists with its dotted path. Lists count from 1."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from flatten_settings(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _dump_attack_settings(settings: AttackSettings) -> dict[str, Any]:
    values = _omit_later_defaults(
        asdict(settings), asdict(AttackSettings()), FORMAT_1_ATTACK_FIELDS
    )
    return {key: value for key, value in values.items() if key not in UNHASHED_ATTACK_FIELDS} | {
        "strategy": _dump_component(values["strategy"], STRATEGIES),
        "techniques": [_dump_component(entry, TECHNIQUES) for entry in values["techniques"]],
    }


def _dump_component(values: dict[str, Any], registry: Mapping[str, type]) -> dict[str, Any]:
    name = values["name"]
    defaults = asdict(registry[name]()) if name in FORMAT_1_COMPONENT_FIELDS else {}
    return _omit_later_defaults(values, defaults, FORMAT_1_COMPONENT_FIELDS.get(name, ()))


def _dump_model_settings(settings: BaseModel, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Dump a surrogate or a target. Only those with a local model have later fields."""
    fields = ModelSettings.model_fields if isinstance(settings, ModelSettings) else {}
    defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    values = settings.model_dump(mode="json", exclude=set(exclude))
    return _omit_later_defaults(values, defaults, FORMAT_1_MODEL_FIELDS)


def _omit_later_defaults(
    values: dict[str, Any], defaults: Mapping[str, Any], format_1_fields: Collection[str]
) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key in format_1_fields
        or key not in defaults
        or to_jsonable_python(value) != to_jsonable_python(defaults[key])
    }


def _hash_plugin_sources(settings: dict[str, Any]) -> list[str]:
    values = {str(value) for path, value in flatten_settings(settings) if path != "name"}
    return sorted(
        {plugins.hash_module_source(name) for name in values if name.startswith(plugins.PREFIX)}
    )
