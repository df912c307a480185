"""A call and a chain of callbacks on declared devices, with no synchronising by hand.

Run it with `python examples/cuda_callbacks.py`. With no GPU, the same code runs on the CPU.
"""

import torch

import cudarpc


def square(matrix: torch.Tensor) -> torch.Tensor:
    """Runs on the worker "gpu", on streams that have waited for `matrix`."""
    return matrix @ matrix


def main() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = min(2, torch.accelerator.device_count()) if accelerator else 0
    devices = [torch.device(accelerator.type, index) for index in range(count)] if accelerator else []
    first, last = (devices[0], devices[-1]) if devices else (torch.device("cpu"),) * 2
    if not devices:
        print("There is no GPU here, so this runs on the CPU.")

    # Both workers declare the same number of devices, which then pair up by position.
    with cudarpc.local_cluster(["gpu"], cudarpc.RpcOptions(devices=devices)):
        matrix = torch.ones(256, 256, device=first)  # its kernel may not have run yet
        future = cudarpc.rpc_async("gpu", square, args=(matrix,))
        matrix.zero_()  # ordered after the capture, so the call still sees ones

        # A callback may use any declared device, whether or not the value is on it.
        moved = future.then(lambda done: done.value().to(last) / 256)
        total = moved.then(lambda done: done.value().sum())

        result = total.wait()  # this thread's streams now wait for the result; the host does not
        print(f"The callbacks could use {[str(device) for device in total.devices]}")
        print(f"The sum is {result.item():.0f} on {result.device}")


if __name__ == "__main__":
    main()
