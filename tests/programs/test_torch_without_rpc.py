"""cudarpc and the switch on a torch whose RPC is emptied, and on one where it is missing."""

import os

import pytest

from tests.programs import torch_without_rpc
from tests.puppets import free_port

PROGRAM = """
    import sys
    import torch
    import cudarpc

    class Boxed(torch.nn.Linear):
        def forward(self, x):
            return torch.distributed.rpc.RRef(super().forward(x))

    def trains(rpc, dist_autograd, RemoteModule, DistributedOptimizer):
        layer = RemoteModule(f"{rpc.get_worker_info(0).name}/cpu", torch.nn.Linear, args=(1, 1, False))
        optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=0.5)
        before = layer.forward(torch.ones(1)).item()
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [layer.forward(torch.ones(1)).sum()])
            optimizer.step(context_id)
        assert abs(before - layer.forward(torch.ones(1)).item() - 0.5) < 1e-6

    def waits(rpc):
        assert torch.futures.wait_all([rpc.rpc_async(0, abs, (-3,))]) == [3]
        assert torch.futures.collect_all([rpc.rpc_async(0, abs, (-4,))]).wait()[0].wait() == 4
        try:
            torch.futures.wait_all([rpc.rpc_async(0, divmod, (1, 0))])
        except ZeroDivisionError:
            return
        raise AssertionError("wait_all hid an error")

    def doubled(x: torch.Tensor, times: list[int]) -> torch.Tensor:
        return x * times[0]

    def without_the_switch():
        assert not hasattr(torch._C, "_distributed_rpc") and not hasattr(torch._C, "_distributed_autograd")
        assert not hasattr(sys.modules.get("torch.distributed.rpc"), "init_rpc")
        cudarpc.init_rpc("alone", None, 0, 1, cudarpc.RpcOptions(init_method=f"file://{sys.argv[1]}/store"))
        waits(cudarpc)
        layer = cudarpc.nn.RemoteModule("alone/cpu", torch.nn.Linear, args=(1, 1, False))
        layer(torch.ones(1)).sum().backward()
        assert layer.remote_parameters()[0].local_value().grad.item() == 1
        cudarpc.shutdown()

    def with_the_switch():
        import torch.distributed.autograd as dist_autograd
        from torch.distributed import rpc
        from torch.distributed.nn.api.remote_module import RemoteModule
        from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer
        from torch.distributed.rpc.constants import UNSET_RPC_TIMEOUT
        from torch.distributed.rpc.functions import async_execution
        from tensordict.nn import TensorDictModule
        from torchrl.collectors.distributed import RPCCollector
        from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer
        from torchrl.testing.mocking_classes import CountingEnv

        assert rpc.is_available() and dist_autograd.is_available()
        assert torch.distributed.nn.RemoteModule is RemoteModule is cudarpc.nn.RemoteModule
        policy = TensorDictModule(torch.Tensor.bool, ["observation"], ["action"])
        how = {"sync": True, "launcher": "mp", "tcp_port": sys.argv[2]}
        collector = RPCCollector([CountingEnv], policy, frames_per_batch=4, total_frames=4, **how)
        buffer = rpc.remote(1, RemoteTensorDictReplayBuffer, kwargs={"storage": LazyTensorStorage(8)})
        for batch in collector:
            rpc.rpc_sync(1, RemoteTensorDictReplayBuffer.extend, (buffer, batch.reshape(-1)))
        print(buffer.rpc_sync(UNSET_RPC_TIMEOUT).__len__(), rpc.api._all_gather(7, ["TRAINER_NODE"]))

        trains(rpc, dist_autograd, RemoteModule, DistributedOptimizer)
        waits(rpc)
        alone = torch.distributed.new_group([0], use_local_synchronization=True)  # TorchRL made the default
        replica = torch.nn.parallel.DistributedDataParallel(
            Boxed(1, 1), process_group=alone, find_unused_parameters=True
        )
        replica(torch.tensor([3.0])).local_value().sum().backward()
        script = getattr(torch.jit, "script", lambda function: function)  # torch 2.16 has none
        print(replica.module.weight.grad.item(), script(doubled)(torch.ones(1), [2]).item())
        collector.shutdown()

    if __name__ == "__main__":
        without_the_switch()
        cudarpc.replace_torch_rpc()
        with_the_switch()
"""


@pytest.mark.parametrize("how", ["emptied", "missing"])
def test_cudarpc_and_a_program_with_torchrl_under_the_switch(python, tmp_path_factory, how):
    """TorchRL's collector is a child process, which gets the switch as under `cudarpc run`."""
    folder = torch_without_rpc.build(how, tmp_path_factory.mktemp(how))
    python.environment["PYTHONPATH"] += f"{os.pathsep}{folder}"
    python.environment["GLOO_SOCKET_IFNAME"] = "lo"
    lines = python.run(python.write("program.py", PROGRAM), python.directory, free_port())
    assert [line for line in lines if "[torchrl]" not in line] == ["4 {'TRAINER_NODE': 7}", "3.0 2.0"]
