import os
import secrets
from pathlib import Path

import pytest

import cudarpc
from cudarpc import rpc_async, rpc_sync, testing


def test_freezing_and_killing_a_clusters_worker():
    token = secrets.token_hex()
    with cudarpc.local_cluster(["x"], cudarpc.RpcOptions(token=token)) as cluster:
        first = cluster.pid("x")
        for shown in ("cmdline", "environ"):  # checked here because a cluster is slow to start
            assert token.encode() not in Path(f"/proc/{first}/{shown}").read_bytes()
        reference = cudarpc.remote("x", int)
        with testing.frozen(cluster, "x"):
            patient = rpc_async("x", os.getpid)
            with pytest.raises(cudarpc.RpcTimeoutError):
                rpc_sync("x", int, timeout=0.2)
            assert not patient.done()
        assert patient.wait() == first
        with testing.killed(cluster, "x"), pytest.raises(cudarpc.WorkerLostError, match="'x'"):
            rpc_sync("x", int)
        assert rpc_sync("x", os.getpid) == cluster.pid("x") != first
        with pytest.raises(cudarpc.ReferenceLostError):
            reference.to_here()
        with pytest.raises(cudarpc.UnknownWorkerError, match="'main'"), testing.frozen(cluster, "main"):
            pass
