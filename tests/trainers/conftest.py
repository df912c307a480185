import pytest

from tests.puppets import hosting


@pytest.fixture(scope="package")
def workers():
    """For all the tests, since each must import transformers."""
    with hosting(["a", "b"], {name: {"remat_budget": "1MiB"} for name in "ab"}):
        yield
