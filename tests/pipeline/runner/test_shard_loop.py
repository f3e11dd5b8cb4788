"""The main loop with a GPU's schedule, on which loading and saving overlap with crafting."""

import threading

import pytest

from sea_eval import run_audit
from sea_eval.pipeline.generation.image_cache import ImageCache
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.runner import executor, shard_loop
from tests.helpers.audits import interrupt_audit, read_image_files, write_audit

GPU_SCHEDULE = shard_loop.get_shard_schedule("cuda:0")


def use_gpu_schedule(monkeypatch):
    monkeypatch.setattr(shard_loop, "get_shard_schedule", lambda device: GPU_SCHEDULE)


def test_loading_and_saving_overlap_with_crafting(tmp_path, monkeypatch):
    audit = write_audit(tmp_path, images=30, margin=14, shard_size=16)
    sequential = run_audit(audit, tmp_path / "sequential")
    craft_shard, load, save = executor.craft_shard, ImageCache.load_shard, ImageCache.save_shard
    second_loaded, second_crafting, job_sizes = threading.Event(), threading.Event(), []

    def load_and_signal(cache, image_ids):
        jobs = load(cache, image_ids)
        if image_ids.start:
            second_loaded.set()
        return jobs

    def craft_after_second_load(jobs, *hooks):
        assert second_loaded.wait(60)
        if job_sizes:
            second_crafting.set()
        job_sizes.append(len(jobs[0].pixels))
        return craft_shard(jobs, *hooks)

    def save_after_second_start(*arguments):
        assert second_crafting.wait(60)
        save(*arguments)

    use_gpu_schedule(monkeypatch)
    monkeypatch.setattr(ImageCache, "load_shard", load_and_signal)
    monkeypatch.setattr(executor, "craft_shard", craft_after_second_load)
    monkeypatch.setattr(ImageCache, "save_shard", save_after_second_start)
    overlapped = run_audit(audit, tmp_path / "overlapped")
    assert job_sizes == [16, 14]
    assert overlapped.results == sequential.results
    assert read_image_files(overlapped.folder) == read_image_files(sequential.folder)


def test_interruption_saves_crafted_shards_and_bounds_prefetching(tmp_path, monkeypatch):
    use_gpu_schedule(monkeypatch)
    interrupt_audit(write_audit(tmp_path, images=24, shard_size=4), tmp_path / "out", count=9)
    assert len(list(tmp_path.glob("out/images/sea/*"))) == 8
    assert len(list(tmp_path.glob("out/images/clean/*"))) == 16


def test_crafting_progress_is_monotonic(tmp_path, monkeypatch):
    counts = []

    class RecordingProgress(Progress):
        def report_progress(self, step, completed, total):
            if step == "craft sea":
                counts.append(completed)

    use_gpu_schedule(monkeypatch)
    run_audit(write_audit(tmp_path, shard_size=4), tmp_path / "out", progress=RecordingProgress())
    assert (counts, counts[-1]) == (sorted(counts), 12)


@pytest.mark.parametrize("method", ["load_shard", "save_shard"])
def test_error_on_io_thread_is_raised(tmp_path, monkeypatch, method):
    def raise_error(*_):
        raise OSError("disk full")

    use_gpu_schedule(monkeypatch)
    monkeypatch.setattr(ImageCache, method, raise_error)
    with pytest.raises(OSError, match="disk full"):
        run_audit(write_audit(tmp_path, shard_size=4), tmp_path / "out")
