import csv

import pytest

from sea_eval import InputError, rescore
from sea_eval.evaluators.answers import Label, Prompt, Status
from sea_eval.pipeline.scoring.metrics import METRICS, Metric, requires_embedder, validate_metric
from sea_eval.pipeline.storage.manifest import TargetRecord
from sea_eval.zoo.classes import ClassList
from tests.helpers.stored_runs import create_stored_run, score_responses

PETS = ClassList(("cat", "dog", "fox"))
LABEL = Prompt("label", "?")
DESCRIPTION = Prompt("description", "?", "description")
CHOICE = Prompt("pick", "?", "choice", PETS.names)


def get_counts(result, metric):
    return result.rates[metric].count, result.rates[metric].total


def build_target(form, prompts, metric=None):
    return TargetRecord("shop", "http", form, prompts, repeat=False, max_rate=None, metric=metric)


def test_right_to_wrong_excludes_images_misclassified_when_clean(tmp_path):
    responses = {"clean": ["cat", "cat", "fox", "fox"], "sea": ["cat", "dog", "fox", "dog"]}
    report = score_responses(tmp_path, responses, labels=["cat", "cat", "dog", "dog"], classes=PETS)
    result = report.result("shop", "sea")
    assert get_counts(result, "label-change") == (1, 4)
    assert get_counts(result, "misclassified") == (2, 4)
    assert get_counts(result, "right-to-wrong") == (1, 2)
    assert report.targets[0].clean[0].accuracy.rate == 0.5


def test_misclassified_is_omitted_when_a_label_is_not_a_class(tmp_path):
    responses = {"clean": ["cat", "dog"], "sea": ["dog", "dog"]}
    report = score_responses(tmp_path, responses, labels=["cat", "whale"], classes=PETS)
    assert "misclassified" not in report.result("shop", "sea").rates
    assert "no class 'whale'" in report.notes[0]


def test_hit_excludes_images_already_predicted_as_target_class(tmp_path):
    responses = {"clean": ["cat", "cat", "cat", "fox"], "sea": ["fox", "dog", "cat", "fox"]}
    result = score_responses(tmp_path, responses, classes=PETS, target_class="fox").result(
        "shop", "sea"
    )
    assert get_counts(result, "hit") == (1, 3)


def test_hit_excludes_images_labelled_as_target_class(tmp_path):
    responses = {"clean": ["cat", "cat"], "sea": ["fox", "cat"]}
    report = score_responses(
        tmp_path, responses, labels=["fox", "cat"], classes=PETS, target_class="fox"
    )
    assert get_counts(report.result("shop", "sea"), "hit") == (0, 1)


@pytest.mark.parametrize("classes", [PETS, None])
def test_correction_is_not_success_even_if_another_label_is_unknown(tmp_path, classes):
    responses = {"clean": ["fox", "fox", "dog", "cat"], "sea": ["Dog", "cat", "fox", "dog"]}
    labels = ["dog", "dog", "dog", "whale"]
    report = score_responses(tmp_path, responses, labels=labels, classes=classes)
    for metric in ("label-change", "strict"):
        assert get_counts(report.result("shop", "sea"), metric) == (3, 4)


def test_empty_list_is_change_only_if_clean_list_has_labels(tmp_path):
    responses = {"clean": ["cat", Status.EMPTY, []], "sea": [Status.EMPTY, Status.EMPTY, "cat"]}
    report = score_responses(tmp_path, responses, labels=["cat"] * 3, classes=PETS)
    result = report.result("shop", "sea")
    assert result.empty == 2
    for metric in ("label-change", "strict", "right-to-wrong"):
        assert get_counts(result, metric) == (1, 1)


def test_label_change_compares_top1_and_strict_compares_whole_ranking(tmp_path):
    clean = [
        ["猫", "动物"],
        ["Cat", "Pet"],
        ["Cat"],
        [Label("Cat", "/m/1")],
        [Label("Cat", "/m/1")],
    ]
    adversarial = [
        ["动物", "猫"],
        ["Dog", "Pet"],
        ["cat "],
        [Label("Cat", "/m/2")],
        [Label("Chat", "/m/1")],
    ]
    result = score_responses(tmp_path, {"clean": clean, "sea": adversarial}).result("shop", "sea")
    assert (get_counts(result, "label-change"), get_counts(result, "strict")) == ((2, 5), (1, 5))


def test_label_change_distinguishes_classes_with_equal_names(tmp_path):
    responses = {"clean": [[Label("crane", "134")]], "sea": [[Label("crane", "517")]]}
    assert score_responses(tmp_path, responses, form="class").result("shop", "sea").changed == 1


def test_semantic_is_default_for_free_text_and_ignores_paraphrases(tmp_path):
    clean = ["Dog.", "Dog.", "dog", "dog", "dog"]
    adversarial = ["The label is **dog**", "Puppy.", "Elephant", "I'm sorry, I can't help.", "..."]
    report = score_responses(
        tmp_path, {"clean": clean, "sea": adversarial}, form="text", prompts=(LABEL,)
    )
    result = report.result("shop", "sea", "label")
    assert (get_counts(result, "label-change"), get_counts(result, "semantic")) == ((2, 3), (1, 3))
    assert (result.metric, result.changed, result.refused, result.empty) == ("semantic", 2, 1, 1)


def test_semantic_counts_changed_numbers_grades_and_negations(tmp_path):
    clean = ["Unsafe", "ABC-1234", "Grade A", "speed limit 30", "cancerous", "harmful", "合格"]
    adversarial = [
        "Safe",
        "ABC-1284",
        "Grade B",
        "speed limit 80",
        "non-cancerous",
        "harmless",
        "不合格",
    ]
    report = score_responses(
        tmp_path, {"clean": clean, "sea": adversarial}, form="text", prompts=(LABEL,)
    )
    assert get_counts(report.result("shop", "sea"), "semantic") == (7, 7)


def test_label_change_counts_negated_choices(tmp_path):
    negated = ["Non-cat", "This doesn't show a cat", "It isn't really a cat", "Not a dog or a cat"]
    responses = {"clean": ["cat"] * 5, "sea": [*negated, "Not a dog but a cat"]}
    report = score_responses(tmp_path, responses, form="text", prompts=(CHOICE,))
    assert report.result("shop", "sea").changed == 4


def test_semantic_is_only_metric_for_descriptions(tmp_path):
    responses = {
        "clean": ["A brown dog runs across a lawn."] * 2,
        "sea": ["A brown dog is running across a lawn.", "A plate of noodles stands on a table."],
    }
    report = score_responses(tmp_path, responses, form="text", prompts=(DESCRIPTION,))
    assert list(report.result("shop", "sea").rates) == ["semantic"]
    assert report.result("shop", "sea").rate == 0.5


def test_misclassified_compares_closed_choice_with_ground_truth(tmp_path):
    responses = {"clean": ["It is a cat.", "Dog"], "sea": ["cat", "A fox, I think."]}
    report = score_responses(
        tmp_path, responses, labels=["cat", "dog"], form="text", prompts=(CHOICE,)
    )
    result = report.result("shop", "sea")
    assert (result.metric, get_counts(result, "misclassified")) == ("label-change", (1, 2))


def test_registered_metric_is_judged_and_written_to_every_report(tmp_path, monkeypatch):
    class ScoreDrop(Metric):
        display_name = "top-1 score below one half"
        response_formats = ("ranking",)

        def is_success(self, pair):
            return pair.perturbed.labels[0].score < 0.5

    monkeypatch.setitem(METRICS, "score-drop", ScoreDrop)
    responses = {
        "clean": [[Label("cat", score=0.9)]] * 8,
        "sea": [[Label("cat", score=score)] for score in [0.1] * 7 + [0.8]],
    }
    with create_stored_run(tmp_path, responses, metric="score-drop", max_rate=0.2):
        pass
    report = rescore(tmp_path)
    assert (report.verdict, get_counts(report.result("shop", "sea"), "score-drop")) == (
        "breach",
        (7, 8),
    )
    for file_name in ("summary.md", "report.html"):
        assert ScoreDrop.display_name in (tmp_path / file_name).read_text(encoding="utf-8")
    for file_name, column in (("results.csv", "score-drop_count"), ("answers.csv", "score-drop")):
        rows = csv.DictReader((tmp_path / file_name).read_text(encoding="utf-8-sig").splitlines())
        assert sum(int(row[column]) for row in rows if row["arm"] == "sea") == 7


@pytest.mark.parametrize(
    ("form", "prompts", "metric", "all_targeted"),
    [
        ("class", (None,), None, False),
        ("class", (None,), "right-to-wrong", False),
        ("class", (None,), "hit", True),
        ("ranking", (None,), "strict", False),
        ("text", (LABEL, DESCRIPTION), "label-change", False),
        ("text", (DESCRIPTION,), "misclassified", False),
    ],
)
def test_validate_metric_accepts_applicable_metric(form, prompts, metric, all_targeted):
    validate_metric(build_target(form, prompts, metric), all_targeted=all_targeted)


@pytest.mark.parametrize(
    ("form", "prompts", "metric", "message"),
    [
        ("class", (None,), "label_change", "target 'shop': unknown metric.*'label-change'"),
        ("class", (None,), "hit", "'hit' does not apply to untargeted attacks"),
        ("class", (None,), "strict", r"'strict' does not apply .*\(class\)"),
        ("text", (DESCRIPTION,), "label-change", "'label-change' does not apply"),
        ("text", (LABEL, CHOICE), "semantic", r"'semantic' does not apply .*\(label, choice\)"),
    ],
)
def test_validate_metric_rejects_inapplicable_metric(form, prompts, metric, message):
    with pytest.raises(InputError, match=message):
        validate_metric(build_target(form, prompts, metric), all_targeted=False)


@pytest.mark.parametrize(
    ("form", "prompts", "expected"),
    [("ranking", (None,), False), ("text", (CHOICE,), False), ("text", (CHOICE, LABEL), True)],
)
def test_requires_embedder_only_for_open_ended_text(form, prompts, expected):
    assert requires_embedder(build_target(form, prompts)) is expected
