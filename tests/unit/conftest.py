import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """So that a test has the same values in each run, whichever tests its worker ran before."""
    torch.manual_seed(0)
