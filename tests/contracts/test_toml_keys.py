"""The frozen keys and values of audit files and study files. An unknown key is an `InputError`."""

import re

import pytest
import tomli_w
import torch

from sea_eval import InputError, load_audit
from tests.contracts.golden import create_models
from tests.contracts.support import CLASSES, SURROGATES, read_csv, run_command

METRICS = ["label-change", "strict", "semantic", "misclassified", "right-to-wrong", "hit"]
PAPER_TARGETS = """
    IncV3 IncV4 IncResV2 Res152 V19 D121 MobileV2 Dpn131 ViT-B Swin-B DeiT-B PiT-B ATadv ATens3
    ATens4 ATens HGD RS
"""
TECHNIQUE_SETTINGS = {
    "vt": {"copies": 2, "radius": 1.0},
    "pgn": {"copies": 2, "radius": 1.0, "balance": 0.4},
    "di": {"probability": 0.4, "ratio": 1.2},
    "ti": {"size": 3},
    "si": {"copies": 2},
    "ssa": {"copies": 2, "noise": 0.5, "spread": 0.4},
    "ghost": {"skip": 0.1, "dropout": 0.1},
    "midway": {"share": 0.4},
    "sgm": {"factor": 0.5},
    "soft-relu": {"sharpness": 2.0},
    "view": {"resolution": 0.5, "zoom": 1.1, "shift": 0.01},
}
STRATEGY_SETTINGS = {
    "svre": {"rounds": 2},
    "adaea": {"beta": 5.0, "threshold": -0.2, "start_noise": 0.01},
    "smer": {"rounds": 2, "rate": 0.01, "weight_decay": 0.001},
    "cwa": {"reverse_step": 0.1, "inner_step": 100.0},
}
ATTACK = {"recipe": "paper", "surrogates": SURROGATES}
LOCAL = {"kind": "local", "model": "python:exact_models:target", "classes": CLASSES}
HTTP = {"kind": "http", "endpoint": "https://example.invalid/classify", "labels": "label"}
PROMPTS = [
    "label",
    "description",
    {"name": "custom", "text": "Name the object.", "style": "label"},
    {"name": "closed", "style": "choice", "choices": CLASSES},
]
ATTACKS = {
    "all keys": ATTACK
    | {"name": "a", "model_folder": ".", "target_class": "red", "batch_size": 2, "device": "cpu"}
    | {"per_step": 2, "selection": "shuffle", "strategy": "mean", "techniques": ["di"]}
    | {"loss": "logit", "targeted": True, "epsilon": 8, "steps": 4, "step_size": 2}
    | {"momentum": 0.9, "seed": 1, "precision": "float32"},
    "images": {"images": "photos"},
    **{
        name: ATTACK | {"techniques": [{"name": name} | settings]}
        for name, settings in TECHNIQUE_SETTINGS.items()
    },
    **{
        name: ATTACK | {"per_step": 2, "strategy": {"name": name} | settings}
        for name, settings in STRATEGY_SETTINGS.items()
    },
}
TARGETS = {
    "local": LOCAL
    | {"max_rate": 0.5, "metric": "label-change", "repeat": True, "weights": "weights.pt"}
    | {"size": 16, "mean": 0.5, "std": 0.5, "model_folder": ".", "resize": 20, "crop": 16}
    | {"interpolation": "bicubic", "device": "cpu"},
    "defences": LOCAL
    | {
        "defences": [
            {"name": "jpeg", "quality": 50},
            {"name": "bit-depth", "bits": 4},
            {"name": "resize-pad", "ratio": 1.2, "seed": 1},
            {"name": "smoothing", "sigma": 0.1, "samples": 50, "alpha": 0.1, "early_stop": False},
        ]
    },
    "local-vlm": {"kind": "local-vlm", "model": "organisation/model", "device": "cpu"}
    | {"processor": {"do_image_splitting": False}, "max_tokens": 8, "prompts": PROMPTS},
    "http": HTTP
    | {"body": "multipart", "field": "file", "headers": {"A": "b"}, "params": {"c": "d"}}
    | {"requests_per_second": 1, "concurrency": 1, "timeout": 1, "backoff": 1, "max_queries": 1}
    | {"max_queries_per_month": 1, "price_per_1000": 1, "classes": CLASSES},
    "template": HTTP | {"body": "json", "template": {"file": "{image}"}},
    "google": {"kind": "google", "max_labels": 3},
    "openai": {"kind": "openai", "endpoint": "https://example.invalid/v1", "model": "model"}
    | {"key": "MY_TOKEN", "max_tokens": 8, "extra": {"temperature": 0}, "prompts": PROMPTS},
    **{metric: HTTP | {"metric": metric} for metric in METRICS},
}
SECTIONS = {
    "top level": {"name": "a", "seed": 1, "device": "cpu", "runs": "r", "shard_size": 2}
    | {"note": "text"},
    "data": {
        "data": {"images": "photos", "labels": "labels.csv", "label_base": 0, "classes": CLASSES}
        | {"limit": 2, "size": 16, "fit": "crop"}
    },
    "scoring": {
        "scoring": {"semantic_model": "a/b", "label_threshold": 0.5, "description_threshold": 0.5}
    },
    "cron": {"schedule": {"cron": "0 3 * * *", "timezone": "UTC", "skip_after": "1h"}},
    "interval": {"schedule": {"interval": "6h"}},
    "alerts": {"alerts": {"webhook": "WEBHOOK", "block": "slack/a", "heartbeat": "HEARTBEAT"}},
    "scheduler": {"cluster": {"scheduler": "tcp://example.invalid:8786"}},
    "workers": {"cluster": {"workers": 2}},
    **{f"attacks: {name}": {"attacks": [table]} for name, table in ATTACKS.items()},
    **{f"targets: {name}": {"targets": [{"name": "t"} | table]} for name, table in TARGETS.items()},
}


@pytest.fixture
def project(copy_project):
    directory = copy_project()
    torch.save(create_models(1)[0].state_dict(), directory / "weights.pt")
    return directory


def write_toml(path, content):
    path.write_text(tomli_w.dumps(content), encoding="utf-8")
    return path


def load_sections(project, sections):
    content = {"data": {"images": "photos"}, "attacks": [ATTACK]} | sections
    return load_audit(write_toml(project / "audit.toml", content))


@pytest.mark.parametrize("name", SECTIONS)
def test_audit_file_accepts_keys(project, name):
    assert load_sections(project, SECTIONS[name]) is not None


def test_audit_file_rejects_unknown_key(project):
    with pytest.raises(InputError, match="shard_sise"):
        load_sections(project, {"shard_sise": 2})


@pytest.mark.parametrize(
    "model",
    [
        {"model": "timm:resnet18.a1_in1k"},
        {"model": "hf:organisation/model"},
        {"model": "onnx:weights.pt"},
        {"model": "folder:resnet_v2_152", "weights": "weights.pt"},
    ],
    ids=lambda table: table["model"],
)
def test_audit_file_accepts_model_scheme(project, model):
    assert load_sections(project, {"targets": [{"name": "t", "kind": "local"} | model]}) is not None


@pytest.mark.parametrize("name", ["clean", "noise", "repeat"])
def test_control_arm_name_is_reserved(project, name):
    with pytest.raises(InputError, match=name):
        load_sections(project, {"attacks": [ATTACK | {"name": name}]})


def test_study_file_accepts_keys(project):
    study = {
        "title": "All keys",
        "measure": "success",
        "success": "label-change",
        "seeds": 1,
        "device": "cpu",
        "model_folder": ".",
        "data": {"images": "photos", "size": 16},
        "targets": [{"name": "main"} | LOCAL],
        "side_targets": [{"name": "side"} | LOCAL],
        "attack": ATTACK | {"steps": 1, "first": 2, "limit": 3},
        "grid": {"attack": {"A": {}, "B": {"epsilon": 8}, "C": {"epsilon": 4}}},
        "skip": ["C"],
        "compare": [["A", "B"]],
        "plot": ["Mean"],
        "published": {"columns": ["main"], "rows": {"A": [50.0]}},
        "small": {"seeds": 1},
    }
    path = write_toml(project / "keys.toml", study)
    exit_code, output = run_command("study", path, "--out", project / "out")
    assert exit_code == 0, output
    result_directory = project / "out" / "keys-paper"
    assert {"table.md", "table.csv", "plot.png"} <= {p.name for p in result_directory.iterdir()}
    assert {row["cell"] for row in read_csv(result_directory / "table.csv")} >= {"A", "B"}


def test_study_file_extends_built_in_study(project):
    study = {"extends": "table1", "measure": "models"}
    path = write_toml(project / "extended.toml", study)
    exit_code, output = run_command("study", path, "--out", project / "out")
    assert exit_code == 0, output


def test_study_file_accepts_paper_target_headings(project):
    study = {"title": "Headings", "targets": ["?"], "grid": {"attack": {"A": ATTACK}}}
    exit_code, output = run_command("study", write_toml(project / "headings.toml", study))
    assert exit_code == 2
    # The error for an unknown heading lists the valid ones.
    assert set(PAPER_TARGETS.split()) <= set(re.findall(r"[\w-]+", output))
