import pytest
import torch

from qbackend.registry import registry

DEVICES = ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plugins():
    """The registry, put back as it was when the test ends."""
    before = {name: dict(table) for name, table in vars(registry()).items()}
    yield registry()
    vars(registry()).update(before)
