import pytest
import torch


@pytest.fixture(autouse=True)
def _seed_torch():
    """Make random weights and images independent of the order of the tests."""
    torch.manual_seed(0)
