"""`replace_torch_rpc` and `cudarpc run`, on programs that never mention cudarpc."""

import os
import signal
import sys
import types

import pytest

import cudarpc
from tests.puppets import free_port, together

FOR_TORCH = """
    import os, sys
    import torch
    import torch.distributed as dist
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.distributed.rpc import RRef

    class Boxed(torch.nn.Linear):
        def forward(self, x):
            return RRef(super().forward(x))

    def train():
        layer = RemoteModule("worker1/cpu", torch.nn.Linear, args=(1, 1, False))
        optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=0.5)
        before = layer.forward(torch.ones(1)).item()
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [layer.forward(torch.ones(1)).sum()])
            optimizer.step(context_id)
        return round(before - layer.forward(torch.ones(1)).item(), 3)

    def run(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        shards = sharded_tensor.full(spec, (2,), rank + 1.0, init_rrefs=True).remote_shards()
        replica = torch.nn.parallel.DistributedDataParallel(Boxed(1, 1), find_unused_parameters=True)
        replica(torch.tensor([float(rank)])).local_value().sum().backward()
        hybrid = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(2):
            with dist_autograd.context() as context_id:
                x = rpc.rpc_sync(1 - rank, torch.mul, (torch.ones(1, requires_grad=True), 4 * rank))
                dist_autograd.backward(context_id, [hybrid(x).sum()])
                averaged = dist_autograd.get_gradients(context_id)[hybrid.module.weight]
        if rank == 0:
            print(type(rpc.rpc_async(1, abs, (1,))).__name__, train(), sys.argv[1:])
            print(shards[1][0].to_here().tensor.item(), replica.module.weight.grad.item(), averaged.item())
        rpc.shutdown()

    if __name__ == "__main__":
        if "RANK" in os.environ:
            run(int(os.environ["RANK"]))
        else:
            torch.multiprocessing.spawn(run, nprocs=2)
"""


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_a_program_for_torch_runs_unchanged(python, launcher):
    port = free_port()
    python.environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    python.write("for_torch.py", FOR_TORCH)
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    command = (
        f"{torchrun} -m cudarpc run for_torch.py" if launcher == "torchrun" else "-m cudarpc run -m for_torch"
    )
    lines = python.run(*command.split(), "-m", "--help")
    assert lines == ["CUDAFuture 0.5 ['-m', '--help']", "2.0 0.5 2.0"]
    assert "rpc is deprecated" not in python.stderr  # as torch 2.16's own init_rpc says


TORCHRL = """
    import cudarpc
    cudarpc.replace_torch_rpc()

    import sys, torch
    import torch.distributed.rpc as rpc
    from tensordict.nn import TensorDictModule
    from torchrl.collectors.distributed import RPCCollector
    from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer
    from torchrl.testing.mocking_classes import CountingEnv

    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(1))

        def forward(self, observation):
            return self.value.detach().bool()

    if __name__ == "__main__":
        policy = TensorDictModule(Constant(), ["observation"], ["action"])
        how = {"sync": True, "launcher": "mp", "tcp_port": sys.argv[1]}
        collector = RPCCollector([CountingEnv], policy, frames_per_batch=4, total_frames=8, **how)
        buffer = rpc.remote(1, RemoteTensorDictReplayBuffer, kwargs={"storage": LazyTensorStorage(8)})
        for batch in collector:
            print(batch["action"].sum().item())
            rpc.rpc_sync(1, RemoteTensorDictReplayBuffer.extend, (buffer, batch.reshape(-1)))
            policy.module.value.data += 1
            collector.update_policy_weights_()
        sample = rpc.rpc_sync(1, RemoteTensorDictReplayBuffer.sample, (buffer, 3))
        print(buffer.rpc_sync().__len__(), list(sample.batch_size), [each.name for each in cudarpc.workers()])
        collector.shutdown()
"""


def test_torchrls_collector_and_replay_buffer(python):
    lines = python.run(python.write("rl.py", TORCHRL), free_port())
    assert [line for line in lines if "[torchrl]" not in line] == [
        "0",
        "4",
        "8 [3] ['TRAINER_NODE', 'COLLECTOR_NODE_1']",
    ]


def test_a_child_keeps_its_own_sitecustomize_and_loads_nothing_unasked(python):
    (python.directory / "site").mkdir()
    python.write("site/sitecustomize.py", "mark = 'theirs'")
    python.environment["PYTHONPATH"] += f"{os.pathsep}{python.directory / 'site'}"
    source = (
        "import sys, sitecustomize; print(sitecustomize.mark, 'torch' in sys.modules, __name__); sys.exit(7)"
    )
    assert python.run("-m", "cudarpc", "run", python.write("plain.py", source), status=7) == [
        "theirs False __main__"
    ]


@pytest.mark.parametrize(("arguments", "text"), [((), "Give a script"), (("absent.py",), "no file")])
def test_run_with_no_program(python, arguments, text):
    python.run("-m", "cudarpc", "run", *arguments, status=2)
    assert text in python.stderr


def test_nothing_is_replaced_unless_asked_and_too_late_is_an_error(stage):
    def switch_late():
        import torch.distributed.rpc as rpc

        library = sys.modules["library"] = types.ModuleType("library")
        library.RRef, environment = rpc.RRef, dict(os.environ)
        with pytest.raises(cudarpc.RpcError, match="too late: library has imported torch's RRef"):
            cudarpc.replace_torch_rpc()
        assert rpc.RRef is not cudarpc.RRef and dict(os.environ) == environment
        del library.RRef
        cudarpc.replace_torch_rpc()
        cudarpc.replace_torch_rpc()
        assert rpc.RRef is rpc.PyRRef is cudarpc.RRef and not hasattr(cudarpc, "PyRRef")

    def switch_while_torch_runs():
        import torch.distributed.rpc as rpc

        options = rpc.TensorPipeRpcBackendOptions(init_method=url, _transports=["uv"], _channels=["basic"])
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        rpc.init_rpc("x", rank=0, world_size=1, rpc_backend_options=options)
        with pytest.raises(cudarpc.RpcError, match="too late: torch's own init_rpc"):
            cudarpc.replace_torch_rpc()

    url = stage.options["init_method"]
    stage.puppet().run(switch_late)
    stage.puppet().run(switch_while_torch_runs)


def gather(value, names=None):
    from torch.distributed.rpc import api

    return api._require_initialized(api._all_gather)(value, names)


def test_all_gather_keeps_its_rounds_apart_and_hears_of_a_death(stage):
    x, y, z = puppets = stage.group(["x", "y", "z"])
    together(puppets, cudarpc.replace_torch_rpc)
    rounds = together(puppets, lambda: [gather(step * cudarpc.get_worker_info().id) for step in range(5)])
    assert rounds == [[{"x": 0, "y": step, "z": 2 * step} for step in range(5)]] * 3
    assert together([y, z], gather, 1, {"y", "z"}) == [{"y": 1, "z": 1}] * 2
    x.start(gather, None)
    z.signal(signal.SIGKILL)
    y.start(gather, None)
    for survivor in (x, y):
        with pytest.raises(cudarpc.WorkerLostError, match="'z'"):
            survivor.result()


def test_torchs_wait_all_raises_while_other_calls_are_under_way(stage):
    def wait():
        import torch

        cudarpc.replace_torch_rpc()
        held, plain = cudarpc.CUDAFuture(), torch.futures.Future()
        with pytest.raises(ZeroDivisionError):
            torch.futures.wait_all([held, plain, cudarpc.rpc_async("x", divmod, (1, 0))])
        held.set_result(1)
        plain.set_result(2)
        mixed = [held, plain, cudarpc.rpc_async("x", abs, (-3,))]
        return torch.futures.wait_all(mixed), torch.futures.wait_all([plain])

    assert stage.joined("x", 0, 1).run(wait) == ([1, 2, 3], [2])


def test_torchs_replicas_run_their_communication_hook_in_a_context(stage, tmp_path, monkeypatch):
    def gradient(rank):
        import torch
        import torch.distributed as dist

        def add_up(_state, bucket):
            summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return summed.then(lambda future: future.value()[0])

        cudarpc.replace_torch_rpc()
        dist.init_process_group("gloo", store=dist.FileStore(f"{tmp_path}/gloo"), rank=rank, world_size=2)
        replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        replica.register_comm_hook(None, add_up)
        with cudarpc.autograd.context() as context_id:
            cudarpc.autograd.backward(context_id, [replica(torch.tensor([rank + 3.0])).sum()])
            gradients = cudarpc.autograd.get_gradients(context_id)
            return [gradients[each].item() for each in replica.parameters()]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    puppets = stage.group(["x", "y"])
    for rank, puppet in enumerate(puppets):
        puppet.start(gradient, rank)
    assert [puppet.result() for puppet in puppets] == [[7, 2]] * 2


def test_torchs_private_functions_raise_and_do_not_return_with_their_work_undone(stage):
    def use():
        from torch.distributed.rpc import api

        cudarpc.replace_torch_rpc()
        for action in (api._wait_all, lambda: api._use_rpc_pickler(None)):
            with pytest.raises(cudarpc.RpcError, match="no version of"):
                action()
        with pytest.raises(cudarpc.WorkerLostError):
            api._barrier(["x", "y"])

    x, y = stage.group(["x", "y"])
    y.signal(signal.SIGKILL)
    x.run(use)


def test_a_rank_that_never_joins_may_be_running_torchs_rpc(stage):
    with pytest.raises(cudarpc.RpcTimeoutError, match=r"rank 1 never joined.*torch's own RPC"):
        stage.joined("x", 0, 2, init_timeout=0.2)
