import pytest


@pytest.fixture(autouse=True)
def compiling_only_on_request(request):
    """Compiling a step takes seconds, so only the files that set `COMPILES` do so."""
    if not getattr(request.module, "COMPILES", False):
        from gaudi_helpers import skip_compiling  # not before the file has installed the card

        skip_compiling(request.getfixturevalue("monkeypatch"))
