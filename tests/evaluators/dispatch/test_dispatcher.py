from sea_eval.evaluators.adapter import Adapter, TargetSettings
from sea_eval.evaluators.answers import Answer, Prompt, Query
from sea_eval.evaluators.dispatch.dispatcher import LocalDispatcher, create_batches


class LocalStub(Adapter):
    """Records the size of each batch, and calls `on_batch` with itself."""

    def __init__(self, batch_size, on_batch=lambda adapter: None):
        super().__init__(TargetSettings(name="stub", kind="python:x:y"))
        self.batch_size, self.on_batch, self.batch_sizes = batch_size, on_batch, []

    def ask(self, images, prompt):
        self.batch_sizes.append(len(images))
        self.on_batch(self)
        return [Answer(text="cat")] * len(images)


def create_queries(image_count, prompts=(None,)):
    return [
        Query(image_id, arm, b"", prompt)
        for image_id in range(image_count)
        for prompt in prompts
        for arm in ("clean", "sea", "noise")
    ]


def test_local_dispatcher_sends_full_batches_and_saves_once_per_batch():
    adapter, saved_batches, queries = LocalStub(128), [], create_queries(256)
    LocalDispatcher(adapter, saved_batches.append).send_queries(queries)
    assert adapter.batch_sizes == [len(batch) for batch in saved_batches] == [128] * 6
    assert [query for batch in saved_batches for query, _ in batch] == queries


def test_local_dispatcher_follows_reduced_batch_size():
    adapter = LocalStub(8, lambda adapter: setattr(adapter, "batch_size", 4))
    LocalDispatcher(adapter, list).send_queries(create_queries(6))
    assert adapter.batch_sizes == [8, 4, 4, 2]


def test_local_dispatcher_stops_on_model_error_and_keeps_earlier_responses():
    def fail_on_second_batch(adapter):
        if len(adapter.batch_sizes) == 2:
            raise ValueError("wrong shape")

    adapter, responses = LocalStub(3, fail_on_second_batch), []
    dispatcher = LocalDispatcher(adapter, responses.extend)
    dispatcher.send_queries(create_queries(4))
    assert "ValueError: wrong shape" in dispatcher.stop_reason
    assert (len(responses), adapter.batch_sizes) == (3, [3, 3])


def test_create_batches_fills_batches_across_interleaved_prompts():
    prompts = [Prompt("first", "a"), Prompt("second", "b")]
    batches = list(create_batches(create_queries(6, prompts), lambda: 8))
    assert [len(batch) for batch in batches] == [8, 8, 8, 8, 2, 2]
    assert all(len({query.prompt for query in batch}) == 1 for batch in batches)
