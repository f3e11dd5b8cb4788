import torch
from torch import nn

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.runtime.soft_relu import soften_relu_gradients
from tests.attackers.helpers import create_inputs


def test_soft_relu_changes_only_derivative_and_only_within_context():
    images = create_inputs() - 0.5
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.ReLU(True), nn.Flatten())).double()
    prepared = prepare_model(model, images, use_half=False)

    def compute_output_and_derivative():
        inputs = images.clone().requires_grad_()
        output = prepared.module(inputs.clone())
        return output, torch.autograd.grad(output.sum(), inputs)[0]

    with soften_relu_gradients(3):
        output, derivative = compute_output_and_derivative()
    assert torch.equal(output, images.relu().flatten(1))
    rms = images.square().mean((1, 2, 3), keepdim=True).sqrt()
    torch.testing.assert_close(derivative, (3 * images / rms).sigmoid())
    assert torch.equal(compute_output_and_derivative()[1], (images > 0).double())
