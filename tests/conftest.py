import os

import pytest

from tests.puppets import Stage

os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start


@pytest.fixture(scope="session", autouse=True)
def _private_token_file(tmp_path_factory):
    """No test reads or makes the user's own token."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        for name in ("CUDARPC_TOKEN", "RANK", "WORLD_SIZE", "TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def stage():
    stage = Stage()
    yield stage
    stage.close()


@pytest.fixture(params=["auto", "tcp", "grpc"])
def transport(request):
    return request.param
