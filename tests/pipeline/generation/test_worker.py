import hashlib
import threading

import numpy as np
import pytest

from sea_eval import craft_audit, load_audit
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.generation import worker
from sea_eval.pipeline.generation.arms import load_arms
from tests.helpers.audits import write_audit


@pytest.mark.parametrize(("size", "epsilon"), [(8, 16), (9, 255), (11, 1), (32, 0)])
def test_noise_matches_numpy_generator(size, epsilon):
    pixels = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    generator = np.random.default_rng([7, int.from_bytes(hashlib.sha256(pixels).digest())])
    signs = generator.integers(0, 2, pixels.shape, np.int16) * 2 - 1
    expected = np.clip(pixels + signs * epsilon, 0, 255)
    assert np.array_equal(worker.add_sign_noise(pixels, epsilon, 7), expected)


def test_craft_shard_stops_after_one_step_when_cancelled(tmp_path):
    audit = load_audit(write_audit(tmp_path, images=2))
    [arm] = load_arms(audit, load_dataset(audit).samples).crafted
    pixels = np.zeros((2, 32, 32, 3), np.uint8)
    job = worker.AttackJob("sea", arm.spec, pixels, (0, 0), (-1, -1), measure_memory=False)
    updates, cancelled = [], threading.Event()
    cancelled.set()
    with pytest.raises(worker.CraftingCancelledError):
        worker.craft_shard([job], lambda *update: updates.append(update), cancelled)
    assert updates == [("sea", 1.5)]


def test_worker_configures_allocator_on_cpu(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(worker, "retain_freed_memory", lambda: calls.append(True))
    craft_audit(write_audit(tmp_path, images=1, device="cpu"), tmp_path / "out")
    assert calls
