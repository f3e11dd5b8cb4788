import pytest

from sea_eval.evaluators.answers import Answer, Label
from sea_eval.pipeline.scoring.predictions import parse_prediction


@pytest.mark.parametrize("form", ["class", "ranking"])
def test_parse_prediction_keeps_all_labels_and_scores(form):
    labels = tuple(Label(f"class {rank}", str(rank), 1 / (rank + 1)) for rank in range(8))
    assert parse_prediction(Answer(labels=labels), form, None).labels == labels
