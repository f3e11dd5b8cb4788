import pytest
import torch

from sea_eval import InputError, craft_audit
from tests.helpers import tiny
from tests.helpers.audits import (
    build_attack_section,
    find_free_port,
    interrupt_audit,
    read_image_files,
    write_audit,
)

pytestmark = pytest.mark.slow

# This surrogate's gradient varies enough for any change in arithmetic to alter the pixels. On a
# worker it counts its passes, and the first worker to reach 12 is killed if the file `kill` exists.
INSTRUMENTED_MODEL_SOURCE = """
import contextlib, multiprocessing, os, pathlib, signal
import torch
from models import Tiny

DIRECTORY = pathlib.Path(__file__).parent
pass_count = 0

class InstrumentedModel(Tiny):
    def forward(self, images):
        global pass_count
        if multiprocessing.parent_process() and torch.is_grad_enabled():
            pass_count += 1
            (DIRECTORY / f"worker-{os.getpid()}").touch()
            if pass_count == 12:
                with contextlib.suppress(FileNotFoundError):
                    (DIRECTORY / "kill").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
        return 50 * self.texture(images)

def build_model():
    return InstrumentedModel(7)
"""


@pytest.mark.parametrize("kill_worker", [False, True])
def test_two_workers_match_single_process(tmp_path, monkeypatch, kill_worker):
    (tmp_path / "instrumented.py").write_text(INSTRUMENTED_MODEL_SOURCE, encoding="utf-8")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    surrogates = [{"model": "python:instrumented:build_model", "classes": tiny.CLASSES}]
    attacks = [
        build_attack_section(surrogates=surrogates, per_step=1, techniques=["di"], batch_size=4)
    ]
    expected = craft_audit(write_audit(tmp_path, images=100, attacks=attacks), tmp_path / "inline")
    if kill_worker:
        (tmp_path / "kill").touch()
    audit = write_audit(tmp_path, attacks=attacks, cluster={"workers": 2})
    assert read_image_files(craft_audit(audit, tmp_path / "cluster")) == read_image_files(expected)
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    assert not (tmp_path / "kill").exists()


def test_interruption_does_not_wait_for_pending_shards(tmp_path):
    attacks = [build_attack_section(steps=100)]
    audit = write_audit(tmp_path, images=24, shard_size=2, attacks=attacks, cluster={"workers": 1})
    interrupt_audit(audit, tmp_path / "out", count=1)
    assert 2 <= len(list(tmp_path.glob("out/images/sea/*"))) <= 6


def test_unreachable_scheduler_error_names_key(tmp_path):
    audit = write_audit(tmp_path, cluster={"scheduler": f"tcp://127.0.0.1:{find_free_port()}"})
    with pytest.raises(InputError, match=r"cluster\.scheduler"):
        craft_audit(audit, tmp_path / "out")
