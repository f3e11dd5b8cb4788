import pytest
import torch

from sea_eval.errors import InputError
from sea_eval.pipeline.progress import Progress
from tests.helpers import tiny
from tests.helpers.studies import (
    IMAGE_COUNT,
    build_emulated_targets,
    build_local_target,
    count_crafted_images,
    count_responses,
    get_estimates,
)


def test_query_limit_applies_across_seeds(run_tiny_study, emulators):
    with pytest.raises(InputError, match="max_queries"):
        run_tiny_study(
            "table6", "paper", targets=build_emulated_targets("table6", emulators), seeds=60
        )
    assert emulators["qwen"].received_image_count == 0


def test_studies_reuse_images_and_responses(run_tiny_study, tmp_path):
    partial = run_tiny_study("table3", only=["MI"])
    assert partial.tables[0].title.endswith("partial")
    assert (count_crafted_images(tmp_path), count_responses(tmp_path)) == (
        2 * IMAGE_COUNT,
        4 * IMAGE_COUNT,
    )
    assert (
        get_estimates(run_tiny_study("figure3", only=["SEA / m=2"]))["MI / SEA / m=2"]
        == get_estimates(partial)["MI / SEA"]
    )
    assert (count_crafted_images(tmp_path), count_responses(tmp_path)) == (
        2 * IMAGE_COUNT,
        4 * IMAGE_COUNT,
    )
    limited = run_tiny_study("table4", only=["SEA"], limit=3)
    assert get_estimates(limited)["MI / SEA"]["Minutes"].value > 0
    assert count_crafted_images(tmp_path) == 2 * IMAGE_COUNT
    complete = run_tiny_study("table3")
    assert count_crafted_images(tmp_path) == 16 * IMAGE_COUNT
    assert "partial" not in complete.tables[0].title
    assert complete.directory != partial.directory


def test_interrupted_study_resumes(run_tiny_study, tmp_path, data_section):
    class InterruptingProgress(Progress):
        def report_progress(self, step, completed, total):
            if step.startswith("query"):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_tiny_study("table9", progress=InterruptingProgress())
    assert 0 < count_responses(tmp_path) < 5 * IMAGE_COUNT
    run_tiny_study("table9")
    assert (count_crafted_images(tmp_path), count_responses(tmp_path)) == (
        3 * IMAGE_COUNT,
        5 * IMAGE_COUNT,
    )


def test_target_with_new_weights_is_queried_again(run_tiny_study, tmp_path):
    weights, means = tmp_path / "weights.pt", []
    for sign in (1, -1):
        state = tiny.target().state_dict()
        torch.save(state | {"colour": sign * state["colour"]}, weights)
        result = run_tiny_study(
            "table9", only=["Learned"], targets=[build_local_target("custom", weights=weights)]
        )
        means.append(get_estimates(result)["MI / Learned"]["Noise"].value)
    assert means[0] < means[1]
    assert count_crafted_images(tmp_path) == IMAGE_COUNT


def test_explicit_batch_size_disables_image_reuse(run_tiny_study, tmp_path):
    run_tiny_study("table1", only=["SEA(4,3)"])
    run_tiny_study("figure9", only=["MI / SEA(4,3)"])
    assert count_crafted_images(tmp_path) == (1 + 4) * IMAGE_COUNT


def test_seeds_vary_attack_on_same_images(run_tiny_study, tmp_path):
    estimates = get_estimates(run_tiny_study("table10", only=["SEA(4,2)"], limit=4))["SEA(4,2)"]
    assert estimates["Images"].value == 4
    assert "tiny sd" in estimates
    assert count_crafted_images(tmp_path) == 3 * 4
