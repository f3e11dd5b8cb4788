import pytest

from sea_eval.evaluators.answers import Query
from tests.helpers.dispatching import connect_emulator, create_adapter
from tests.helpers.emulators.services import ChatGlmEmulator, OpenAiEmulator, QwenEmulator


@pytest.mark.parametrize(
    ("emulator_class", "decoding"),
    [
        (QwenEmulator, {"temperature": 0, "top_k": 1}),
        (ChatGlmEmulator, {"do_sample": False, "thinking": {"type": "disabled"}}),
        (OpenAiEmulator, {"temperature": 0}),
    ],
)
def test_chat_adapter_sends_every_prompt_with_greedy_decoding(emulator_class, decoding, tmp_path):
    path = tmp_path / "notes.txt"  # DashScope's legacy API would upload this file
    path.touch()
    prompts = ["description", {"name": "path", "text": str(path), "style": "label"}]
    overrides = {"prompts": prompts, "max_tokens": 99, "extra": {"top_p": 0.5}, "concurrency": 1}
    with emulator_class() as service, connect_emulator(service, **overrides) as harness:
        [query] = harness.create_queries(1)
        harness.send_queries(
            [Query(0, "clean", query.png, prompt) for prompt in harness.adapter.prompts]
        )
    expected_texts = ["Describe the image no more than 50 words", str(path)]
    assert [entry.prompt for entry in service.log] == expected_texts
    body = service.log[0].body
    expected_parameters = decoding | {"seed": 1, "max_tokens": 99, "top_p": 0.5}
    assert expected_parameters.items() <= body.get("parameters", body).items()


def test_extra_accepts_model_parameters_that_resemble_credentials():
    extra = {"max_tokens": 9, "stop_token": "</s>", "tokenizer": "a", "prompt_cache_key": "b"}
    assert create_adapter({"name": "q", "kind": "qwen", "extra": extra}).settings.extra == extra
