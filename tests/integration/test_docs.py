"""Checks that the documentation matches the code."""

import re
import runpy
import sqlite3
import sys
import tomllib
from contextlib import closing
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import sea_eval
from sea_eval import AttackSettings, load_audit, run_audit
from sea_eval.attackers.losses import LOSSES
from sea_eval.attackers.selections import SELECTIONS
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.cli.app import app
from sea_eval.evaluators.faults import Fault
from sea_eval.evaluators.registry import TARGET_KINDS, get_adapter_class
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit, ClusterConfig
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.config.schedule import AlertsConfig, ScheduleConfig
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring import results
from tests.helpers import tiny
from tests.helpers.audits import build_attack_section, build_local_target, write_audit
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import HttpEmulator

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
}


def get_keys(*settings_types):
    return {key for settings_type in settings_types for key in settings_type.model_fields}


def get_reference(page_name):
    return PAGES[ROOT / "docs/reference" / f"{page_name}.md"]


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A working directory with the plugin examples of the API reference as modules."""
    examples = "\n".join(
        block for block in find_code_blocks(get_reference("api"), "python") if "\nclass " in block
    )
    for module_name in ("brightness", "gamma", "my_service", "api_examples"):
        (tmp_path / f"{module_name}.py").write_text(examples, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("page_names", "keys"),
    [
        ("configuration", get_keys(Audit, AttackConfig) - {"overrides", "settings"}),
        ("commands", {(c.name or c.callback.__name__) for c in app.registered_commands}),
        ("attacks", {field.name for field in fields(AttackSettings)}),
        ("data", get_keys(DataConfig)),
        ("free-text", get_keys(ScoringConfig)),
        ("schedules", get_keys(ScheduleConfig, AlertsConfig, ClusterConfig)),
        (
            "configuration hosted models",
            get_keys(*(get_adapter_class(k).settings_type for k in TARGET_KINDS)),
        ),
    ],
)
def test_reference_documents_every_key_and_command(page_names, keys):
    text = "".join(map(get_reference, page_names.split()))
    documented = re.findall(r"(?:`\[*|^)(\w+)(?:[`\]]| [=A-Z\[])", text, re.MULTILINE)
    assert keys - set(documented) == set()


def test_reference_documents_every_attack_component():
    for name in [*SELECTIONS, *STRATEGIES, *TECHNIQUES, *LOSSES]:
        assert f"`{name}`" in get_reference("attacks")


def test_reference_documents_every_public_name():
    for name in [*sea_eval.__all__, *(f"Fault.{category.name}" for category in Fault)]:
        assert re.search(rf"`(sea_eval\.)?{name}[`(]", get_reference("api")), name


def test_reference_documents_every_report_field():
    report_types = filter(is_dataclass, vars(results).values())
    field_names = {
        field.name
        for report_type in report_types
        if report_type.__module__ == results.__name__
        for field in fields(report_type)
    }
    assert "verdict" in field_names
    assert field_names - set(re.findall(r"`(\w+)`", get_reference("run-format"))) == set()


@pytest.mark.parametrize(
    "page",
    # These two guides contain a study file, and models that need the user's files.
    [page for page in PAGES if page.stem not in ("compare-attacks", "local-model")],
    ids=lambda page: page.stem,
)
@pytest.mark.usefixtures("plugin_directory")
def test_toml_examples_are_valid_audits(page):
    chat_target = {"name": "chat", "kind": "qwen"}
    for example in find_code_blocks(PAGES[page], "toml"):
        sections = tomllib.loads(example)
        if "prompts" in sections:
            sections = {"targets": [chat_target | sections]}
        load_audit({"data": {"images": "."}} | sections)


def test_relative_links_resolve():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked_path = (page.parent / file).resolve() if file else page
            assert linked_path.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked_path, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", name.lower()).replace(" ", "-") for name in headings}
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_api_reference_local_plugins_run(plugin_directory):
    prefix = "python:api_examples:"
    custom_attack = build_attack_section(
        techniques=[f"{prefix}RandomBrightness"],
        strategy=f"{prefix}MedianLogit",
        selection=f"{prefix}RoundRobin",
        loss=f"{prefix}NegativeProbability",
    )
    targets = [
        {"name": "brightness", "kind": f"{prefix}BrightnessClassifier"},
        build_local_target(name="defended", defences=[f"{prefix}Gamma"]),
    ]
    report = run_audit(
        write_audit(plugin_directory, images=3, attacks=[custom_attack], targets=targets)
    )
    assert [report.result(target["name"], "sea").scored for target in targets] == [3, 3]
    assert report.attacks[0].unchanged == 0


def test_api_reference_hosted_kind_retries_and_parses_labels(
    plugin_directory, start_emulator, monkeypatch
):
    service = start_emulator(HttpEmulator(script=["server", *[Response(200, b"cat dog")] * 4]))
    service.is_authorized = lambda request: request.headers["X-Token"] == service.key
    service.parse_request = lambda request: ([request.body], None, None)
    monkeypatch.setenv("MY_TOKEN", service.key)
    target = {"name": "mine", "kind": "python:my_service:MyService", "endpoint": service.endpoint}
    report = run_audit(write_audit(plugin_directory, images=1, targets=[target]))
    with closing(sqlite3.connect(Path(report.folder, "answers.sqlite"))) as database:
        [(labels,)] = database.execute("SELECT DISTINCT labels FROM answers")
    assert re.findall("cat|dog", labels) == ["cat", "dog"]
    assert report.targets[0].sent == 5


@pytest.mark.slow
def test_python_audit_example_runs(tmp_path, monkeypatch, capsys):
    tiny.write_images(tmp_path / "photos", 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["python_audit.py", "photos"])
    runpy.run_path(str(ROOT / "examples/python_audit.py"))
    assert re.search("behind JPEG: [01] of 1 labels changed", capsys.readouterr().out)
