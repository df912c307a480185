import pytest

from tests import handlers


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture(autouse=True)
def _fresh_gates():
    yield
    handlers.reset()
