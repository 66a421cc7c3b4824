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


@pytest.fixture(autouse=True)
def plugins():
    """The registry without the example kernel, so that fallbacks are known, and put back when the test ends."""
    before = {name: dict(table) for name, table in vars(registry()).items()}
    registry().kernels.pop("bitsandbytes", None)
    yield registry()
    vars(registry()).update(before)
