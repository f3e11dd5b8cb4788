"""The frozen commands, options, exit codes, component names, secrets and extras."""

import re
from importlib.metadata import metadata
from unittest import mock

import pytest

from tests.contracts.golden import STRATEGIES, TECHNIQUES
from tests.contracts.support import replace_in_text_files, run_command

OPTIONS = {
    "": "--version",
    "demo": "--out",
    "init": "",
    "check": "--offline",
    "run": "--out --offline --dry-run",
    "attack": "--out",
    "report": "--max-rate --metric --semantic-model --label-threshold --description-threshold",
    "history": "",
    "compare": "",
    "accept": "",
    "serve": "--port",
    "study": "--images --labels --label-base --model-folder --scale --out --only --limit --seeds"
    " --device --skip-missing --dry-run",
    "list": "",
}
COMPONENT_NAMES = {
    "pools": "small paper4 paper18 paper20 paper40 resnet vgg densenet dpn diverse",
    "recipes": "strong fast paper targeted",
    "selections": "random shuffle learned fixed",
    "strategies": " ".join(STRATEGIES),
    "techniques": " ".join(TECHNIQUES),
    "losses": "ce logit",
    "target kinds": "local local-vlm google baidu qwen chatglm openai http",
    "defences": "jpeg bit-depth resize-pad smoothing",
    "prompts": "label description",
    "tables": " ".join(f"table{number}" for number in range(1, 16)),
    "other studies": "figure2 figure3 figure5 figure6 figure7 figure8 figure9 epsilon",
}
SECRETS = """
    GOOGLE_API_KEY GOOGLE_APPLICATION_CREDENTIALS BAIDU_API_KEY BAIDU_SECRET_KEY DASHSCOPE_API_KEY
    ZHIPUAI_API_KEY
"""


@pytest.mark.parametrize(("command", "options"), OPTIONS.items())
def test_command_keeps_its_options(command, options):
    exit_code, output = run_command(*command.split(), "--help")
    assert exit_code == 0, output
    assert set(options.split()) <= set(re.findall(r"^ +(--[\w-]+)", output, re.MULTILINE))


def test_list_prints_every_component_name():
    exit_code, output = run_command("list")
    assert exit_code == 0, output
    first_words = set(re.findall(r"^\W*([\w-]+)", output, re.MULTILINE))
    for category, names in COMPONENT_NAMES.items():
        assert set(names.split()) <= first_words, category


def test_init_writes_every_secret_name(tmp_path):
    exit_code, output = run_command("init", tmp_path)
    assert exit_code == 0, output
    assert (tmp_path / "audit.toml").is_file()
    text = (tmp_path / "secrets.toml").read_text(encoding="utf-8")
    assert set(SECRETS.split()) <= set(re.findall(r"\w+", text))


def test_distribution_keeps_its_extras():
    assert {"onnx", "cluster"} <= set(metadata("sea-eval").get_all("Provides-Extra"))


@pytest.mark.parametrize(
    ("pattern", "options", "expected_code", "verdict"),
    [
        ("series/shop/2*", [], 0, "measured"),
        ("series/shop/2*", ["--max-rate", 0.97], 0, "pass"),
        ("series/shop/2*", ["--max-rate", 0.05], 3, "breach"),
        ("stopped", [], 4, "inconclusive"),
    ],
)
def test_verdict_keeps_its_exit_code(copy_project, pattern, options, expected_code, verdict):
    [run_directory] = copy_project("series", "stopped").glob(pattern)
    exit_code, output = run_command("report", run_directory, *options)
    assert exit_code == expected_code, output
    assert verdict in output.lower()


def test_damaged_database_exits_1(copy_project):
    run_directory = copy_project("stopped") / "stopped"
    (run_directory / "answers.sqlite").write_bytes(b"not a database" * 100)
    assert run_command("report", run_directory)[0] == 1


def test_invalid_input_exits_2(copy_project):
    project = copy_project()
    replace_in_text_files(project, "steps = 4", "steps = 0")
    assert run_command("run", project / "series.toml")[0] == 2


def test_keyboard_interrupt_exits_130(copy_project):
    with mock.patch("torch.autograd.grad", side_effect=KeyboardInterrupt):
        assert run_command("attack", copy_project() / "series.toml")[0] == 130
