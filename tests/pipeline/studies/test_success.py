import re

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import tiny
from tests.helpers.studies import IMAGE_COUNT, build_local_target, get_estimates


def test_success_rate_matches_predictions_on_saved_images(run_tiny_study, tmp_path):
    targets = [build_local_target("tiny"), build_local_target("surrogate", "a")]
    result = run_tiny_study("epsilon", only=["SEA / epsilon=4", "Ens / epsilon=4"], targets=targets)
    error_rates = {}
    for cell in ("Ens", "SEA"):
        [directory] = tmp_path.glob(f"out/audits/*/images/*{cell}*")
        paths = sorted(directory.iterdir())
        images = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
        ground_truth = torch.tensor([int(re.search(r"\d{4}", path.name)[0]) % 3 for path in paths])
        predictions = [
            network().eval()(images / 255).argmax(1) for network in (tiny.target, tiny.a)
        ]
        error_rates[cell] = [
            100 * (predicted != ground_truth).double().mean().item() for predicted in predictions
        ]
        estimates = get_estimates(result)[f"{cell} / epsilon=4"]
        assert [estimates["tiny"].value, estimates["surrogate"].value] == pytest.approx(
            error_rates[cell]
        )
        assert 0 < estimates["Mean"].value == pytest.approx(np.mean(error_rates[cell]))
        assert (estimates["tiny"].white_box, estimates["surrogate"].white_box) == (False, True)
    [paired] = result.results.differences.values()
    assert paired["Mean"].value == pytest.approx(
        np.mean(error_rates["SEA"]) - np.mean(error_rates["Ens"])
    )
    assert "not significant" in result.tables[1].rows[0][3]


def test_paired_difference_is_first_minus_second(run_tiny_study):
    options = {
        "compare": [["epsilon=32", "epsilon=2"]],
        "only": ["SEA/epsilon=2", "SEA/epsilon=32"],
    }
    result = run_tiny_study("epsilon", **options)
    weak, strong = (estimates["Mean"].value for estimates in get_estimates(result).values())
    paired = result.results.differences["SEA / epsilon=32 − SEA / epsilon=2"]["Mean"]
    assert 0 < paired.value == pytest.approx(strong - weak)


def test_targeted_study_counts_hits_and_excludes_side_targets_from_mean(run_tiny_study):
    side_targets = [build_local_target("coarse", defences=[{"name": "bit-depth", "bits": 1}])]
    result = run_tiny_study("table7", side_targets=side_targets, attack={"steps": 8})
    estimates = get_estimates(result)["SEA"]
    assert estimates["Mean"].value == estimates["tiny"].value > 0
    assert "coarse" in estimates
    assert "target class predicted" in result.notes[0]
    assert "The mean excludes coarse." in result.notes


def test_abstention_counts_as_attack_failure(run_tiny_study):
    abstaining = build_local_target(
        "rs", defences=[{"name": "smoothing", "sigma": 4, "samples": 12}]
    )
    result = run_tiny_study("table9", only=["Learned"], targets=[abstaining])
    estimates = get_estimates(result)["MI / Learned"]
    [note] = [note for note in result.notes if "abstained, counted as attack failures" in note]
    assert estimates["Images"].value == IMAGE_COUNT
    assert estimates["rs"].value <= 100 * (1 - int(note.split()[1]) / IMAGE_COUNT) + 1e-9
