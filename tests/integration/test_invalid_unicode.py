"""Invalid Unicode from a target cannot block storing or reporting."""

import sqlite3
from contextlib import closing

import pytest

from sea_eval import Adapter, Answer, Label, rescore, run_audit
from tests.helpers.audits import write_audit
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import HttpEmulator, OpenAiEmulator

INVALID_TEXT = "猫\ud83d"


class InvalidAnswerAdapter(Adapter):
    def ask(self, images, prompt):
        label = Label(INVALID_TEXT, INVALID_TEXT)
        return [Answer(labels=(label,), text=INVALID_TEXT, detail=INVALID_TEXT) for _ in images]


class InvalidErrorAdapter(Adapter):
    def ask(self, images, prompt):
        raise ValueError(INVALID_TEXT)


def test_surrogates_in_responses_and_errors_are_replaced(tmp_path, start_emulator):
    def predict_labels(image, prompt):
        return INVALID_TEXT

    services = [
        HttpEmulator(predict_labels=predict_labels, script=[Response(200, b"\xff\xed")]),
        OpenAiEmulator(predict_labels=predict_labels),
    ]
    targets = [start_emulator(service).build_target_config() for service in services]
    for name in ("InvalidAnswerAdapter", "InvalidErrorAdapter"):
        targets.append({"name": name, "kind": f"python:{__name__}:{name}"})
    report = run_audit(write_audit(tmp_path, images=3, targets=targets), tmp_path / "out")
    assert report.result("http", "sea").scored == 3
    assert "猫?" in report.targets[-1].reasons[0]
    assert "猫?" in (tmp_path / "out/answers.csv").read_text("utf-8")


@pytest.mark.parametrize("labels", [r'[["a\ud83d", null, null]]', r'[["a?", "\udc00", 1]]'])
def test_stored_run_with_surrogate_in_label_is_rescored(tmp_path, start_emulator, labels):
    target = start_emulator(HttpEmulator()).build_target_config()
    run_audit(write_audit(tmp_path, images=2, targets=[target]), tmp_path / "out")
    with closing(sqlite3.connect(tmp_path / "out/answers.sqlite")) as connection, connection:
        connection.execute("UPDATE answers SET labels = ? WHERE arm = 'sea'", [labels])
    rescore(tmp_path / "out")
    assert "a?" in (tmp_path / "out/answers.csv").read_text("utf-8")
