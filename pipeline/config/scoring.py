"""The `[scoring]` section: how free-text responses are compared."""

from pydantic import Field

from sea_eval.settings import Settings

DEFAULT_SEMANTIC_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# benchmarks/semantic_threshold.py calibrates both thresholds, for the default model only.
DEFAULT_LABEL_THRESHOLD = 0.80
DEFAULT_DESCRIPTION_THRESHOLD = 0.93


class ScoringConfig(Settings):
    """The `[scoring]` section.

    Attributes:
        semantic_model: The sentence embedding model that compares responses.
        label_threshold: Minimum cosine similarity at which two labels are equivalent.
        description_threshold: Minimum cosine similarity at which two descriptions are equivalent.
    """

    semantic_model: str = DEFAULT_SEMANTIC_MODEL
    label_threshold: float = Field(default=DEFAULT_LABEL_THRESHOLD, gt=0, le=1)
    description_threshold: float = Field(default=DEFAULT_DESCRIPTION_THRESHOLD, gt=0, le=1)
