import stat
import subprocess
import sys
from importlib.metadata import version

import pytest

import sea_eval
from sea_eval.zoo import models
from tests.helpers import tiny
from tests.helpers.audits import SURROGATES, build_attack_section, build_local_target, write_audit


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sed": 1}, "unknown key 'sed'; did you mean 'seed'?"),
        ({"data": {"limt": 3}}, "data: unknown key 'limt'; did you mean 'limit'?"),
        ({"data": {"images": "nowhere"}}, "nowhere is not a directory"),
        ({"data": {"images": "empty"}}, "empty contains no images"),
        ({"data": {"labels": "absent.csv"}}, "absent.csv"),
        (
            {"attacks": [build_attack_section(epsilom=8)]},
            "attacks[1]: unknown key 'epsilom'; did you mean 'epsilon'?",
        ),
        ({"attacks": [build_attack_section(epsilon=0.03)]}, "write epsilon = 8"),
        (
            {"attacks": [build_attack_section(per_step=4)]},
            "per_step = 4 exceeds the number of surrogates, 3",
        ),
        ({"attacks": [build_attack_section(selection="shufle")]}, "did you mean 'shuffle'?"),
        ({"attacks": [build_attack_section(surrogates="smal")]}, "did you mean 'small'?"),
        ({"attacks": [build_attack_section(surrogates=[])]}, "surrogates is empty"),
        (
            {"attacks": [build_attack_section(surrogates=["timm:resnet18"], per_step=1)]},
            "resnet18.a1_in1k",
        ),
        (
            {"attacks": [build_attack_section(), build_attack_section(name="SEA")]},
            "2 are named 'sea'",
        ),
        ({"attacks": [build_attack_section(name="noise")]}, "name of a control"),
        ({"attacks": [build_attack_section(name="../up")]}, "attacks[1].name"),
        ({"attacks": build_attack_section()}, "start each table with [[attacks]]"),
        ({"targets": [build_local_target(kind="locl")]}, "did you mean 'local'?"),
        ({"targets": [build_local_target(max_rate=30)]}, "targets[1].max_rate: must be a fraction"),
        ({"targets": [build_local_target(metric="semantic")]}, "metric 'semantic' does not apply"),
        ({"targets": [build_local_target(model="python:models:targt")]}, "did you mean 'target'?"),
        ({"targets": [build_local_target(weights="absent.pt")]}, "absent.pt"),
        ({"targets": [{"name": "x", "kind": "local"}]}, "targets[1].model is missing"),
        ({"targets": []}, "no [[targets]]"),
        ({"data": {"images": "~photos"}}, "~photos is not a directory"),
        ({"runs": "labels.csv"}, "labels.csv is a file"),
        ({"schedule": {"interval": True}}, "schedule.interval"),
        ({"alerts": {"webhook": "hooks.example/token"}}, "alerts.webhook: must start with"),
        ({"seed": "3"}, "seed: must be a valid integer; write it without quotes"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"schedule": {"cron": "daily"}}, "schedule.cron"),
        ({"schedule": {"cron": "0 3 * * *", "timezone": "europe/berlin"}}, "'Europe/Berlin'"),
    ],
)
def test_invalid_audit_prints_one_line_before_loading_models(tmp_path, run_cli, overrides, message):
    (tmp_path / "empty").mkdir()
    initial_models = dict(models._model_cache)
    status, output = run_cli("run", write_audit(tmp_path, images=2, **overrides))
    assert (status, output.count("\n")) == (2, 1), output
    assert message in output
    assert models._model_cache == initial_models
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {
                "attacks": [
                    build_attack_section(surrogates=[SURROGATES[0], "timm:resnet18.a1_in1k"])
                ]
            },
            "differ in their classes",
        ),
        (
            {"targets": [{"name": "x", "kind": "local", "model": "hf:no/such-model"}]},
            "no/such-model",
        ),
    ],
)
def test_incompatible_or_missing_model_prints_one_line(tmp_path, run_cli, overrides, message):
    status, output = run_cli("run", write_audit(tmp_path, images=2, **overrides))
    assert (status, output.count("\n"), message in output) == (2, 1, True), output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("command", ["run", "attack", "check", "report", "history", "accept"])
def test_error_names_missing_path(run_cli, command):
    status, output = run_cli(command, "nothing.toml")
    assert (status, "nothing.toml" in output) == (2, True)


def test_toml_syntax_error_names_line(tmp_path, run_cli):
    (tmp_path / "audit.toml").write_text('seed = 0\n[data]\nimages = "C:\\Users"', encoding="utf-8")
    status, output = run_cli("run", "audit.toml")
    assert (status, "line 3" in output, "write / for" in output) == (2, True, True)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("seed\xa0= 0", "no-break spaces"),
        ("name = “shop”", "curly quotes"),
        ("```toml", "code fence"),
        ("seed = 0\rlimit = 1", "Mac line endings"),
        ("repeat = True", "lower case"),
        ("max_rate = 0,30", "decimal point"),
    ],
)
def test_common_toml_mistake_gets_one_hint(tmp_path, run_cli, line, hint):
    (tmp_path / "audit.toml").write_bytes(f"{line}\n".encode())
    status, output = run_cli("run", "audit.toml")
    assert (status, hint in output, output.count(";")) == (2, True, 1), output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_audit_file_with_windows_encoding_loads_identically(tmp_path, encoding):
    audit_file = write_audit(tmp_path, images=1, note="Größe, 商店")
    expected = sea_eval.load_audit(audit_file)
    text = (
        audit_file.read_text(encoding="utf-8")
        .replace("[data]", "[Data]")
        .replace('"local"', '"Local "')
    )
    audit_file.write_text(text, encoding=encoding, newline="\r\n")
    assert sea_eval.load_audit(audit_file) == expected


@pytest.mark.parametrize(
    ("margin", "max_rate", "status", "verdict"),
    [(12, 0.3, 3, "BREACH"), (60, 0.3, 0, "PASS"), (60, 0.1, 4, "INCONCLUSIVE")],
)
def test_exit_status_matches_verdict(tmp_path, run_cli, margin, max_rate, status, verdict):
    audit_file = write_audit(
        tmp_path, margin=margin, targets=[build_local_target(max_rate=max_rate)]
    )
    run_result = run_cli("run", audit_file)
    [run_directory] = (tmp_path / "runs/shop").glob("2*")
    assert (run_result[0], verdict in run_result[1]) == (status, True)
    assert run_cli("report", run_directory) == run_result


def test_attack_prints_run_command_that_resumes_it(tmp_path, run_cli):
    status, output = run_cli("attack", write_audit(tmp_path), "--out", "out")
    assert (status, len(list(tmp_path.glob("out/images/sea/*.png")))) == (0, 12)
    assert not (tmp_path / "out/report.json").exists()
    assert run_cli(*output.split()[-4:])[0] == 0


def test_init_writes_valid_audit_and_private_secrets_file(tmp_path, run_cli):
    (tmp_path / ".gitignore").write_bytes(b"*.log")
    assert run_cli("init")[0] == 0
    assert stat.S_IMODE((tmp_path / "secrets.toml").stat().st_mode) == 0o600
    assert (tmp_path / ".gitignore").read_bytes() == b"*.log\nsecrets.toml\nruns/\n"
    tiny.write_images(tmp_path / "photos", 2)
    assert run_cli("run", "audit.toml", "--dry-run")[0] == 0
    assert run_cli("init")[0] == 2


def test_starter_file_is_valid_when_uncommented(tmp_path, run_cli):
    run_cli("init")
    lines = (tmp_path / "audit.toml").read_text(encoding="utf-8").splitlines()
    uncommented = (line[2:] if " = " in line[:22] or line[:3] == "# [" else line for line in lines)
    text = "\n".join(
        new if old[:1] == "#" else old for old, new in zip(lines, uncommented, strict=True)
    )
    (tmp_path / "audit.toml").write_text(text, encoding="utf-8")
    assert len(sea_eval.load_audit("audit.toml").targets) == 3


def test_list_prints_component_names(run_cli):
    status, output = run_cli("list")
    assert status == 0
    assert {"small", "paper", "shuffle", "svre", "ssa", "chatglm", "jpeg", "table3"} <= set(
        output.split()
    )


def test_target_name_is_escaped_in_terminal_and_reports(tmp_path, run_cli):
    name = "=[red]<b>x|y\x1b[2J"
    status, output = run_cli(
        "run", write_audit(tmp_path, targets=[build_local_target(name=name)]), "--out", "out"
    )
    assert (status, "=[red]<b>x|y" in output, "\x1b" in output) == (0, True, False)
    html, csv, summary = (
        (tmp_path / "out" / file).read_text(encoding="utf-8")
        for file in ("report.html", "results.csv", "summary.md")
    )
    assert "<b>x" not in html
    assert csv.splitlines()[1].startswith("'=[red]")
    assert r"=\[red\]\<b\>x\|y" in summary


def test_file_name_cannot_add_terminal_line(run_cli):
    exit_code, output = run_cli("run", "a\nPASS\r\x1b[2J\udcff.toml")
    assert (exit_code, output.count("\n")) == (2, 1)
    assert "a PASS \ufffd[2J\ufffd.toml" in output


def test_version_matches_installed_package(run_cli):
    assert run_cli("--version") == (0, f"sea-eval {version('sea-eval')}\n")


def test_cli_imports_no_heavy_library():
    code = "import sys, sea_eval.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "scipy", "pydantic", "prefect"} & set(imported)


def test_every_public_name_resolves():
    assert all(getattr(sea_eval, name) for name in sea_eval.__all__)
