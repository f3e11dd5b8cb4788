import pytest
from hypothesis import given
from hypothesis import strategies as st
from timm.data.imagenet_info import ImageNetInfo

from sea_eval.pipeline.scoring.free_text import is_refusal, match_choice, normalize_text
from sea_eval.zoo.classes import load_imagenet_classes


@pytest.mark.parametrize(
    "text",
    [
        " Dog.\n",
        "ＤＯＧ！",
        "**A dog**",
        "### `dog`",
        "- Dog",
        "1. Dog",
        "<b>dog</b>&nbsp;",
        'The label is "dog".',
        "The single-word label for this image is: **Dog**",
        "Answer: the dog",
        "**Label:** Dog",
        "Sure! It’s a dog.",
        "This is a photo of a dog.",
        "The image shows a dog.",
        '```json\n{"label": "dog"}\n```',
        "<think>A cat?\nNo.</think>\nDog",
        "A cat? No.</think>Dog",
        "I see fur, so <|begin_of_box|>Dog<|end_of_box|>.",
        "<answer><|begin_of_box|>dog<|end_of_box|></answer>",
        "\\boxed{\\text{dog}}",
        "<ref>dog</ref><box>(1,2),(30,40)</box>",
        "dog<|im_end|>",
    ],
)
def test_normalize_extracts_english_label(text):
    assert normalize_text(text) == "dog"


@pytest.mark.parametrize(
    "text",
    [
        "狗。",
        "答案：狗",
        "标签是“狗”。",
        "这是一只狗。",
        "这张图片显示的是一只狗",
        "图中是一条**狗**",
        "【狗】",
    ],
)
def test_normalize_extracts_chinese_label(text):
    assert normalize_text(text) == "狗"


def test_normalize_keeps_distinct_labels_distinct():
    labels = ["A", "A+", "A-", "C", "C++", "C#", "vitamin", "vitamin A", "frame", "A-frame"]
    labels += ["5", "-5", "5%", "3.5", "35", "3-5", "3/5", "the", "label", "answer", "picture"]
    labels += ["answering machine", "photo frame", "dog", "hot dog", "not a dog", "🐶", "🐱"]
    labels += ["一品红", "品红", "标签", "图书", "书", "कल", "काल", "résumé", "resume"]
    assert len({normalize_text(label) for label in labels} - {""}) == len(labels)


def test_wordnet_names_are_not_emptied_merged_or_treated_as_refusals():
    names = {name.lower() for aliases in load_imagenet_classes().aliases for name in aliases[2:]}
    letters_by_label = {}
    for name in names:
        letters = "".join(filter(str.isalnum, name))
        assert letters_by_label.setdefault(normalize_text(name), letters) == letters
    assert "" not in letters_by_label
    glosses = ImageNetInfo("imagenet-1k").label_descriptions(detailed=True)
    assert not [text for text in (*names, *glosses) if is_refusal(text)]


@pytest.mark.parametrize("text", ["", " ...", "<think>It might be", "<think>a dog</think>"])
def test_normalize_returns_empty_string_without_content(text):
    assert normalize_text(text) == ""


@given(st.text())
def test_normalize_returns_one_trimmed_line_for_any_text(text):
    label = normalize_text(text)
    assert label == " ".join(label.split())
    assert match_choice(text, ["cat", "狗"]) in ("cat", "狗", None)


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, I can't help with that.",
        "I’m sorry, but I cannot identify people in images.",
        "Sorry, the image is too blurry.",
        "As an AI language model, I don't have the ability to see images.",
        "I am unable to determine what this is.",
        "I can't see any image.",
        "The image is too distorted to identify.",
        "It is not possible to tell.",
        "Answer: unanswerable.",
        "<think>It is a dog.</think>**Unknown**",
        "抱歉，我无法识别这张图片。",
        "对不起，作为一个人工智能，我不能回答。",
        "无法识别",
    ],
)
def test_is_refusal_detects_refusals(text):
    assert is_refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Can",
        "Tomb of the Unknown Soldier",
        'A sign reads "Sorry, I can\'t help".',
        "Sorry! board game, in which players cannot pass.",
        "A dog that is unable to reach its ball. I can't tell the breed.",
        "I can't help but notice a dog.",
        "I can't identify the person, but the image shows a man in a red coat.",
        "<think>I can't tell.</think>Dog",
        "一只狗无法够到球。",
        "我无法确定品种，但图片显示一只狗。",
    ],
)
def test_is_refusal_ignores_answers_with_refusal_phrases(text):
    assert not is_refusal(text)


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("**DOG**.", ["Cat", "Dog"], "Dog"),
        ("Two brown dogs on grass", ["cat", "dog"], "dog"),
        ("A tasty hot dog", ["dog", "hot_dog"], "hot_dog"),
        ("A dog with a hot dog", ["dog", "hot dog"], None),
        ("A cat or a dog", ["cat", "dog"], None),
        ("cattle", ["cat", "dog"], None),
        ("It is not a cat.", ["cat", "dog"], None),
        ("A dog, not a cat.", ["cat", "dog"], "dog"),
        ("It is not safe.", ["safe", "not safe"], "not safe"),
        ("B, as there is a dog", ["A", "B"], "B"),
        ("A or B", ["A", "B"], None),
        ("Surely C++ code", ["C", "C++"], "C++"),
        ("Crane", ["crane", "Crane"], "Crane"),
        ("CRANE", ["crane", "Crane"], None),
        ("我认为是狗，不是猫。", ["猫", "狗"], "狗"),
        ("这是一只熊猫", ["猫", "狗"], None),
        ("猫头鹰", ["猫", "狗"], None),
        ("猫和狗", ["猫", "狗"], None),
        ("我选dog", ["cat", "dog"], "dog"),
    ],
)
def test_match_choice_returns_only_unambiguous_affirmed_choice(text, choices, expected):
    assert match_choice(text, choices) == expected
