import pytest
import torch

from sea_eval.evaluators.local.devices import choose_batch_size, use_float32_inference


@pytest.mark.parametrize(
    ("device", "input_size", "expected"),
    [
        ("cuda", 224, 128),
        ("cuda", 448, 32),
        ("cuda", 32, 512),
        ("cuda", 8192, 1),
        ("cpu", 224, 8),
        ("mps", 32, 8),
    ],
)
def test_batch_size_depends_on_device_and_input_size(device, input_size, expected):
    assert choose_batch_size(torch.device(device), input_size) == expected


@pytest.fixture
def backends():
    """The two backends with a TF32 flag. monkeypatch cannot restore these dynamic attributes."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.allow_tf32, matmul.allow_tf32
    yield cudnn, matmul
    cudnn.allow_tf32, matmul.allow_tf32 = previous


@pytest.mark.parametrize("is_tf32_enabled", [False, True])
def test_float32_inference_disables_tf32_and_restores_it_after_error(is_tf32_enabled, backends):
    for backend in backends:
        backend.allow_tf32 = is_tf32_enabled
    flags = []

    def run_failing_pass():
        with use_float32_inference(torch.device("cpu")):
            flags.extend([*(backend.allow_tf32 for backend in backends), torch.is_grad_enabled()])
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        run_failing_pass()
    assert flags == [False, False, False]
    assert [backend.allow_tf32 for backend in backends] == [is_tf32_enabled] * 2
