import pytest
from pydantic import ValidationError

from sea_eval.evaluators.answers import Answer, Status
from sea_eval.evaluators.prompts import PromptedSettings, build_text_response


def resolve_prompts(**overrides):
    return PromptedSettings(name="t", kind="qwen", **overrides).resolved_prompts


def test_default_prompt_is_label_prompt_from_paper():
    [prompt] = resolve_prompts()
    assert prompt.text == "Output a single-word label in English for this image."


def test_prompts_expand_choices_and_keep_custom_text():
    default_choice, custom_choice, description = resolve_prompts(
        prompts=[
            {"name": "default", "choices": ["cat", "dog"]},
            {"name": "custom", "text": "{a} Pick: {choices}", "choices": ["cat", "dog"]},
            {"name": "describe", "text": "What is {this}?", "style": "description"},
        ]
    )
    assert (default_choice.style, default_choice.choices) == ("choice", ("cat", "dog"))
    assert "cat, dog" in default_choice.text
    assert custom_choice.text == "{a} Pick: cat, dog"
    assert (description.text, description.style) == ("What is {this}?", "description")


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["lable"], "did you mean 'label'"),
        ([], "one or more"),
        ("label", "must be a list"),
        (["label", "label"], "unique names"),
        ([{"name": "p", "choices": ["cat", "Cat"]}], "all different"),
        ([{"name": "p", "text": "Pick {choices}"}], "two or more"),
        ([{"name": "p", "text": "Describe it"}], "needs style"),
        ([{"name": "label", "style": "description"}], "fixed style"),
    ],
)
def test_invalid_prompts_are_rejected(prompts, message):
    with pytest.raises(ValidationError, match=message):
        resolve_prompts(prompts=prompts)


def test_text_response_keeps_text_unchanged():
    text = "<think>A dog?\nNo.</think>\nIt is a <|begin_of_box|>Cat<|end_of_box|>."
    assert build_text_response(text, is_truncated=True) == Answer(text=text)


def test_text_response_is_empty_if_truncated_during_reasoning():
    response = build_text_response("<think>A dog", is_truncated=True)
    assert (response.status, response.text) == (Status.EMPTY, "<think>A dog")
    assert "max_tokens" in response.detail
