"""Techniques: composable modifications of the gradient that improve transferability."""

from sea_eval.attackers.techniques import backward, ghost, gradient, input_transforms
from sea_eval.attackers.techniques.base import Technique, Transform

__all__ = ["TECHNIQUES", "Technique", "Transform"]

TECHNIQUES: dict[str, type[Technique]] = {
    "fgsm": gradient.Fgsm,
    "i-fgsm": gradient.IterativeFgsm,
    "mi": gradient.Momentum,
    "ni": gradient.Nesterov,
    "vt": gradient.VarianceTuning,
    "pgn": gradient.PenalizedGradientNorm,
    "di": input_transforms.DiverseInputs,
    "ti": gradient.TranslationInvariance,
    "si": input_transforms.ScaleInvariance,
    "ssa": input_transforms.SpectrumSimulation,
    "ghost": ghost.Ghost,
    "midway": gradient.Midway,
    "sgm": backward.SkipGradient,
    "soft-relu": backward.SoftRelu,
    "view": input_transforms.View,
}
