"""Techniques that modify a surrogate's backward pass and leave its logits unchanged."""

from dataclasses import dataclass
from typing import Annotated

from sea_eval.attackers.options import Range, Share
from sea_eval.attackers.prepare import PreparedModel
from sea_eval.attackers.run import Run
from sea_eval.attackers.techniques.base import Technique


@dataclass
class SkipGradient(Technique):
    """SGM: scales down the gradient of each residual branch relative to its skip connection."""

    order = 81

    factor: Share = 0.8

    def model(self, run: Run, model: PreparedModel) -> PreparedModel:
        return model.add_backward_rules(branch_factor=self.factor)


@dataclass
class SoftRelu(Technique):
    """Gives ReLUs a smooth derivative in the backward pass; the forward pass is unchanged."""

    order = 82

    sharpness: Annotated[float, Range(0.1)] = 4.0

    def model(self, run: Run, model: PreparedModel) -> PreparedModel:
        return model.add_backward_rules(relu_sharpness=self.sharpness)
