"""Computes the cache keys and seeded values whose format-1 results are stored in golden.json.

No value depends on floating-point rounding, so all are equal on every processor.
"""

import hashlib
import runpy
from contextlib import ExitStack
from typing import ClassVar
from unittest import mock

import tomli_w
from PIL import Image

from sea_eval import Attack, AttackSettings, craft_audit
from sea_eval.attackers.techniques import Technique
from tests.contracts.support import (
    CLASSES,
    FORMAT_1,
    SURROGATES,
    create_images,
    query_database,
    read_json,
    run_command,
)

TECHNIQUES = "fgsm i-fgsm mi ni vt pgn di ti si ssa ghost midway sgm soft-relu view".split()  # noqa: SIM905
STRATEGIES = ["mean", "loss", "probability", "svre", "adaea", "smer", "cwa"]
RECORDER = f"python:{__name__}:Recorder"

_PAPER = {"recipe": "paper", "surrogates": SURROGATES, "per_step": 2, "steps": 1}
_ATTACKS = [
    {"name": "default", "surrogates": SURROGATES},
    *(
        {"name": f"recipe-{recipe}", "recipe": recipe, "surrogates": SURROGATES}
        for recipe in ("fast", "paper", "targeted")
    ),
    *(_PAPER | {"name": f"technique-{name}", "techniques": [name]} for name in TECHNIQUES),
    *(_PAPER | {"name": f"strategy-{name}", "strategy": name} for name in STRATEGIES),
    _PAPER
    | {"name": "overrides", "selection": "learned", "loss": "logit", "targeted": True}
    | {"target_class": "blue", "epsilon": 8, "step_size": 2, "momentum": 0.5, "seed": 3}
    | {"precision": "float32", "techniques": [{"name": "ti", "size": 3}, "di"]},
    _PAPER
    | {"name": "preprocessing"}
    | {"surrogates": [table | {"size": 8, "mean": 0.4, "std": 0.2} for table in SURROGATES]},
    {"name": "imported", "images": "external"},
]
# `craft_audit` records the targets' settings, and neither connects to them nor sends a query.
_TARGETS = [
    {"kind": "local", "model": "python:exact_models:target", "classes": CLASSES}
    | {"defences": ["jpeg", "bit-depth", "resize-pad", "smoothing"]},
    {"kind": "local-vlm", "model": "organisation/model"},
    *({"kind": kind} for kind in ("google", "baidu", "qwen", "chatglm")),
    {"kind": "openai", "endpoint": "https://example.invalid/v1", "model": "model"},
    {"kind": "http", "endpoint": "https://example.invalid/classify", "labels": "label"},
]


class Recorder(Technique):
    """Records what the attack loop exposes to a technique at each step."""

    records: ClassVar[dict] = {}

    def model(self, run, model):
        # A copy that another technique made is not in `run.models`.
        indices = [index for index, step_model in run.models.items() if step_model is model]
        self.records["model_calls"] += indices
        return model

    def smooth(self, run, gradient):
        self.records["draws_type"] = type(run.draws)
        self.records["models"].append(list(run.models))
        self.records["numbers"] += [run.draws.numbers("contract", 1) for _ in range(2)]
        self.records["uniform"].append(
            run.draws.uniform("contract", gradient)[0, 0, 0, :2].tolist()
        )
        return gradient


def create_models(count, class_count=3):
    model_type = runpy.run_path(FORMAT_1 / "project" / "exact_models.py")["ColourClassifier"]
    return [model_type(variant, class_count).eval() for variant in range(count)]


def compute_cache_keys(project):
    """Craft every built-in recipe, technique and strategy in `project`, and return the keys."""
    (project / "external").mkdir()
    for path in (project / "photos").iterdir():
        (project / "external" / path.name).write_bytes(path.read_bytes())
    audit_file = project / "keys.toml"
    audit_file.write_text(_format_audit(), encoding="utf-8")
    run_directory = craft_audit(audit_file, project / "keys")
    manifest = read_json(run_directory / "manifest.json")
    image_keys = query_database(run_directory, "SELECT arm, origin FROM pictures WHERE image = 0")
    image_names = query_database(run_directory, "SELECT name FROM images ORDER BY id")
    noise_paths = sorted((run_directory / "images" / "noise").iterdir())
    noise_pixels = b"".join(Image.open(path).tobytes() for path in noise_paths)
    return {
        "arm_keys": {arm["name"]: arm["key"] for arm in manifest["arms"]},
        "image_keys": dict(image_keys),
        "weight_hashes": manifest["arms"][0]["surrogates"],
        "identity": manifest["identity"],
        "image_sample": [name for (name,) in image_names],
        "noise_pixels": hashlib.sha256(noise_pixels).hexdigest(),
    }


def compute_study_keys(project):
    """Run the studies in `project`, and return the names of the files and directories they key."""
    output_directory = project / "study-keys"
    for name in ("success.toml", "diversity.toml"):
        exit_code, output = run_command("study", project / name, "--out", output_directory)
        assert exit_code == 0, output
    return {
        name: [path.name for path in (output_directory / name).iterdir()]
        for name in ("audits", "diversity")
    }


def compute_seeded_values():
    """Return the values that follow from the attack's seed and from each image's content."""
    targeted = Attack(create_models(1, 1000), AttackSettings(targeted=True, seed=7), device="cpu")
    records = _record_attack()
    return {
        "target_classes": targeted.choose_targets(create_images(4), [0, 1, 2, 3]).tolist(),
        "numbers": records["numbers"],
        "uniform": records["uniform"],
        "schedules": {
            selection: _record_attack(selection=selection, image_count=4)["models"]
            for selection in ("random", "shuffle", "fixed")
        },
        "svre_model_calls": _record_attack(strategy="svre")["model_calls"],
        "purposes": {
            name: _record_purposes(records["draws_type"], techniques=[name])
            for name in ("vt", "pgn", "ssa", "di", "view", "ghost")
        }
        | {"adaea": _record_purposes(records["draws_type"], strategy="adaea")},
    }


def _format_audit():
    return tomli_w.dumps(
        {
            "seed": 5,
            "device": "cpu",
            "data": {"images": "photos", "labels": "labels.csv", "size": 16, "limit": 3},
            "attacks": _ATTACKS,
            "targets": [{"name": table["kind"]} | table for table in _TARGETS],
        }
    )


def _record_attack(image_count=1, techniques=(), **overrides):
    Recorder.records = {"models": [], "model_calls": [], "numbers": [], "uniform": []}
    settings = AttackSettings(
        per_step=2, steps=3, seed=7, techniques=[*techniques, RECORDER], **overrides
    )
    attack = Attack(create_models(5), settings, device="cpu", batch_size=1)
    attack(create_images(image_count), [0] * image_count)
    return Recorder.records


def _record_purposes(draws_type, **overrides):
    """Return the `method(purpose)` calls by which a built-in component draws random numbers."""
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(
                    draws_type, name, autospec=True, side_effect=getattr(draws_type, name)
                )
            )
            for name in ("numbers", "uniform", "normal")
        }
        _record_attack(**overrides)
    calls = {(name, call.args[1]) for name, spy in spies.items() for call in spy.call_args_list}
    return sorted(f"{name}({purpose})" for name, purpose in calls if purpose != "contract")
