import copy
import pickle

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import RpcOptions


def test_defaults():
    options = RpcOptions()
    assert (options.init_method, options.rpc_timeout, options.num_worker_threads) == ("env://", 60, 16)
    assert (options.transport, options.init_timeout, options.dead_after) == ("auto", 300, 10)
    assert (options.max_inflight_bytes, options.max_message_bytes) == (256 << 20, 64 << 30)
    assert (options.devices, options.device_maps, options.remat_budget, options.tls) == ([], {}, None, None)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("2GiB", 2 << 30),
        ("2 gb", 2 * 10**9),
        ("1.5G", 15 * 10**8),
        ("512MB", 512 * 10**6),
        (" 64 kib\n", 64 << 10),
        ("1\u00a0Mi", 1 << 20),
        (".5TB", 5 * 10**11),
        ("1_000_000", 10**6),
        ("8192 bytes", 8192),
        ("1e9", 10**9),
        (1e9, 10**9),
        (np.int64(4096), 4096),
        (np.float32(4096), 4096),
        (0.5 * 16385, 8192),
        ("8192.5", 8192),
    ],
)
def test_sizes_as_people_type_them(size, nbytes):
    assert RpcOptions(max_message_bytes=size).max_message_bytes == nbytes


BAD_VALUES = {
    "init_method": ["", "localhost:29500", None],
    "rpc_timeout": [-1, "60", float("nan"), True],
    "num_worker_threads": [0, 1.5, "4"],
    "devices": ["cuda:0", ["cuda"], ["cpu"], ["nonsense"], [-1], 0, ["cuda:0", "xpu:0"]],
    "device_maps": [{0: 1}, {"w": [0]}, {"w": {0: 1, 1: 1}}, {"w": {"cuda": 0}}],
    "transport": ["shm", None],
    "bind_host": ["", "host:80", "tcp://host", 1],
    "advertise_host": ["host:80"],
    "port": [-1, 65536, "80"],
    "data_port": [65536],
    "init_timeout": [0, None],
    "dead_after": [0],
    "token": ["", " \n", b"bytes"],
    "tls": [True, ("a", "b", "c")],
    "max_inflight_bytes": [0, -1, "lots", "1,5G", "2 GiB each", None, float("inf")],
    "max_message_bytes": ["1e99"],
    "remat_budget": [
        *("much", -1, {"nonsense": 1}, {"cpu": "much"}, {"cpu": 0.8}, True, np.True_, float("nan")),
        *(0.8, "0.8", "8e-1", "80%", np.float32(0.8), 1.0, "1.0", 1.5, "1.5 bytes", 7.5, "0.0001KB"),
    ],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, each) for name, values in BAD_VALUES.items() for each in values]
)
def test_a_bad_value_fails_at_once_and_names_the_option(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RpcOptions(**{name: value})
    options = RpcOptions()
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(options, name, value)
    assert vars(options) == vars(RpcOptions())


def test_a_misspelt_option():
    with pytest.raises(AttributeError, match="no option 'rpc_timout'"):
        RpcOptions().rpc_timout = 1


def test_torchs_spelling():
    options = cudarpc.TensorPipeRpcBackendOptions(
        num_worker_threads=8, _transports=["uv"], _channels=["basic"]
    )
    options.set_device_map("w", {"cuda:0": "cuda:1"})
    options.set_device_map("w", {torch.device("cuda:1"): "cuda:2"})
    options.set_devices(["cuda:1", "cuda:0"])
    cuda = [torch.device("cuda", index) for index in range(3)]
    assert (options.devices, options.device_maps) == (cuda[:2], {"w": {cuda[0]: cuda[1], cuda[1]: cuda[2]}})
    with pytest.raises(ValueError, match="already maps cuda:0"):
        options.set_device_map("w", {"cuda:0": "cuda:3"})
    assert vars(pickle.loads(pickle.dumps(options))) == vars(copy.deepcopy(options)) == vars(options)


def test_tls_files_must_exist(tmp_path):
    with pytest.raises(ValueError, match=r"cert file .*missing.pem' does not exist"):
        cudarpc.TlsOptions(tmp_path / "missing.pem", __file__, __file__)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cudarpc.init_rpc("w", rank=False, world_size=1),
        lambda: cudarpc.init_rpc("w", rank=0, world_size=True),
        lambda: cudarpc.futures.wait_all([], timeout=True),
    ],
)
def test_a_bool_is_no_count_and_no_time(call):
    with pytest.raises(TypeError, match=r"True|False"):
        call()
