import pytest
import torch

from qbackend.core.registry import registry

DEVICES = ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plugins():
    """The registry, put back as it was when the test ends."""
    before = {name: dict(table) for name, table in vars(registry()).items()}
    yield registry()
    vars(registry()).update(before)


@pytest.fixture
def install_plugin(tmp_path):
    """Lays a one-module plugin out in `tmp_path` as pip would, for a process that has that on its path."""

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[qbackend]\n{name} = {name}\n")

    return install
