"""Measure the semantic similarity of texts with a sentence-embedding model."""

from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from sea_eval.errors import InputError
from sea_eval.zoo.hub import load_cache_first

_BATCH_SIZE = 32
_MAX_CACHED_TEXTS = 4096
_MAX_TOKENS = 256


class Embedder:
    """Compares texts by the cosine similarity of their mean-pooled token embeddings."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._embeddings: dict[str, np.ndarray] = {}
        self._lock = Lock()  # a process shares one embedder, and tokenizers are not thread-safe

    def compute_similarities(self, text_pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the similarity of each pair, from -1 to 1. Identical texts are not embedded."""
        values: list[float | np.ndarray] = []
        with self._lock:
            for start in range(0, len(text_pairs), _MAX_CACHED_TEXTS // 2):
                chunk = text_pairs[start : start + _MAX_CACHED_TEXTS // 2]
                self._cache_embeddings(
                    {text for pair in chunk if pair[0] != pair[1] for text in pair}
                )
                values += [
                    1.0 if first == second else self._embeddings[first] @ self._embeddings[second]
                    for first, second in chunk
                ]
        return [float(np.clip(value, -1, 1)) for value in values]

    def _cache_embeddings(self, texts: set[str]) -> None:
        if len(self._embeddings.keys() | texts) > _MAX_CACHED_TEXTS:
            self._embeddings.clear()
        # Sorted by length to minimise the padding in each batch.
        cache_misses = sorted(texts - self._embeddings.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(cache_misses), _BATCH_SIZE):
            batch = cache_misses[start : start + _BATCH_SIZE]
            self._embeddings.update(zip(batch, self._embed_texts(batch), strict=True))

    def _embed_texts(self, texts: list[str]) -> np.ndarray:
        """Return unit vectors of shape (len(texts), embedding size)."""
        import torch

        tokens = self._tokenizer(
            texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        )
        with torch.inference_mode():
            hidden_states = self._model(**tokens).last_hidden_state
            pooled = (hidden_states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
            return torch.nn.functional.normalize(pooled).numpy()


@cache
def load_embedder(name: str) -> Embedder:
    """Load an embedding model once per process, from the local cache if possible.

    Args:
        name: A model name on the Hugging Face hub, or a directory.

    Raises:
        InputError: The model cannot be loaded.
    """
    try:
        return load_cache_first(name, _load_pretrained)
    except Exception as error:  # transformers and the hub have no common exception type
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"semantic_model: cannot load {name!r}; check the name, or run once online to "
            f"download it ({first_line})"
        ) from error


def _load_pretrained(name: str, **options: Any) -> Embedder:
    import torch
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name, dtype=torch.float32, **options)
    return Embedder(AutoTokenizer.from_pretrained(name, **options), model.eval())
