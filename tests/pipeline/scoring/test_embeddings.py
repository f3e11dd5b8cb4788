import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from sea_eval.errors import InputError
from sea_eval.pipeline.config.scoring import (
    DEFAULT_DESCRIPTION_THRESHOLD,
    DEFAULT_LABEL_THRESHOLD,
    DEFAULT_SEMANTIC_MODEL,
)
from sea_eval.pipeline.scoring import embeddings
from sea_eval.pipeline.scoring.free_text import normalize_text

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def embedder():
    return embeddings.load_embedder(DEFAULT_SEMANTIC_MODEL)


def test_synonyms_reach_label_threshold(embedder):
    pairs = [("dog", "puppy"), ("car", "automobile"), ("狗", "小狗"), ("狗", "幼犬"), ("dog", "狗")]
    assert min(embedder.compute_similarities(pairs)) >= DEFAULT_LABEL_THRESHOLD


def test_different_objects_fall_below_label_threshold(embedder):
    pairs = [("dog", "cat"), ("dog", "elephant"), ("狗", "猫"), ("狗", "大象"), ("dog", "wolf")]
    assert max(embedder.compute_similarities(pairs)) < DEFAULT_LABEL_THRESHOLD


def test_description_threshold_separates_paraphrase_from_changed_subject(embedder):
    clean, paraphrased, changed = map(
        normalize_text,
        (
            "The image shows a brown dog lying on green grass in a sunny park.",
            "A brown dog rests on the lawn of a park in the sunshine.",
            "The image shows a brown elephant lying on green grass in a sunny park.",
        ),
    )
    paraphrase_similarity, changed_similarity = embedder.compute_similarities(
        [(clean, paraphrased), (clean, changed)]
    )
    assert changed_similarity < DEFAULT_DESCRIPTION_THRESHOLD <= paraphrase_similarity


def test_identical_texts_need_no_model():
    assert embeddings.Embedder(None, None).compute_similarities([("dog", "dog"), ("", "")]) == [
        1,
        1,
    ]


def test_similarities_do_not_depend_on_batch_or_cache_size(embedder, monkeypatch):
    pairs = [("fox", "fox " * count + "cub") for count in (0, 1, 2, 3, 4, 900)]
    embedder._embeddings.clear()
    batched = embedder.compute_similarities(pairs)
    embedder._embeddings.clear()
    monkeypatch.setattr(embeddings, "_MAX_CACHED_TEXTS", 4)
    monkeypatch.setattr(embeddings, "_BATCH_SIZE", 1)
    assert embedder.compute_similarities(pairs) == pytest.approx(batched, abs=1e-5)
    assert len(embedder._embeddings) <= 4


def test_load_embedder_caches_model(embedder):
    assert embeddings.load_embedder(DEFAULT_SEMANTIC_MODEL) is embedder


def test_load_embedder_rejects_unavailable_model(tmp_path):
    for name in ("nobody/no-such-model", str(tmp_path)):
        with pytest.raises(InputError, match="semantic_model: cannot load"):
            embeddings.load_embedder(name)


def test_import_does_not_load_torch():
    modules = ", ".join(
        f"sea_eval.pipeline.{name}"
        for name in ("scoring.embeddings", "scoring.free_text", "data.dataset")
    )
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.slow
def test_default_thresholds_match_benchmark_output(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["semantic_threshold.py"])
    runpy.run_path(str(ROOT / "benchmarks/semantic_threshold.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert f"Labels: threshold {DEFAULT_LABEL_THRESHOLD:.2f}" in output
    assert f"Descriptions: threshold {DEFAULT_DESCRIPTION_THRESHOLD:.2f}" in output
