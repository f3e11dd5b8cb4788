import pytest

from sea_eval import run_audit
from sea_eval.evaluators.adapter import Adapter
from sea_eval.evaluators.answers import Answer, Label
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.storage.database import RunDatabase
from tests.helpers.audits import write_audit


class LargeBatchAdapter(Adapter):
    batch_size, deterministic = 128, True

    def ask(self, images, prompt):
        return [Answer(labels=(Label("cat"),))] * len(images)


def test_local_batches_span_images_and_arms_with_one_transaction_each(tmp_path, monkeypatch):
    save_responses, transaction_sizes = RunDatabase.save_responses, []

    def record_transaction(database, target_name, responses):
        transaction_sizes.append(len(responses))
        save_responses(database, target_name, responses)

    monkeypatch.setattr(RunDatabase, RunDatabase.save_responses.__name__, record_transaction)
    target = {"name": "stub", "kind": f"python:{__name__}:LargeBatchAdapter"}
    run_audit(write_audit(tmp_path, images=90, shard_size=90, targets=[target]), tmp_path / "out")
    assert transaction_sizes == [128, 128, 14]


def test_modified_image_is_not_sent(tmp_path):
    class ModifyingProgress(Progress):
        def report_progress(self, step, completed, total):
            if step == "query tiny":
                for path in tmp_path.glob("out/images/sea/*"):
                    path.write_bytes(b"modified")

    with pytest.raises(OSError, match="changed while the run was using it"):
        run_audit(write_audit(tmp_path), tmp_path / "out", progress=ModifyingProgress())
