import gc
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def no_gc():
    """Leaves only reference counts to free things."""
    gc.disable()
    yield
    gc.enable()
