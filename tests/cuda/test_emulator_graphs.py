"""The emulator's rules for graph capture."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def survives(mode, disturbance, same_thread):
    graph, source, event = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda"), torch.cuda.Event()
    event.record()
    disturb = {"query": event.query, "device": torch.cuda.synchronize}[disturbance]
    try:
        with (
            torch.cuda.graph(graph, capture_error_mode=mode),
            ThreadPoolExecutor() as other,
        ):
            result = source + 1
            with contextlib.suppress(RuntimeError):
                disturb() if same_thread else other.submit(disturb).result()
    except RuntimeError:
        return False
    source.fill_(4)
    graph.replay()
    return result.tolist() == [5] * 4


@pytest.mark.parametrize(
    ("mode", "disturbance", "same_thread", "expected"),
    [
        ("global", "query", False, False),
        ("thread_local", "query", False, True),
        ("thread_local", "query", True, False),
        ("relaxed", "query", True, True),
        ("relaxed", "device", False, False),
    ],
)
def test_what_invalidates_a_capture(emulated, mode, disturbance, same_thread, expected):
    assert emulated(survives, mode, disturbance, same_thread) == expected
