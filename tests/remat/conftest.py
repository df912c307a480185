import pytest

from tests.internals import engine, module, plans
from tests.remat.invariants import check_invariants, cpu_pool


@pytest.fixture(scope="session", autouse=True)
def imported_compiler():
    """Optimizers import this lazily, and the import leaves its caller's tensors in a reference cycle."""
    import torch._dynamo  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_engines(monkeypatch):
    """Every test starts with no budget and nothing in memory, and must leave the pool sound."""
    monkeypatch.setattr(engine, "_engines", {})
    monkeypatch.setattr(module("_tensors.placing"), "engines", engine._engines)
    yield engine._engines
    check_invariants(cpu_pool())


@pytest.fixture(params=["dtr", "coop"])
def policy(request):
    return request.param


@pytest.fixture(params=["roomy", "by operator"])
def way(request, monkeypatch):
    """How a step that fits twice is played: as it would be, or as one that does not."""
    if request.param != "roomy":
        monkeypatch.setattr(plans, "HEADROOM", 1 << 40)
    return request.param
