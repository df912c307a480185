"""The simulator reports each kind of race, and nothing in the corrected program."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .streams import event_on, on

POISON = 0xCD


def kinds(sim):
    return {race.split()[0] for race in sim.races()}


def settled(*values, device):
    """A tensor whose making is over, so that any stream may use it."""
    tensor = torch.tensor(values, dtype=torch.uint8, device=device)
    torch.accelerator.synchronize(device)
    return tensor


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).zero_()


def read(tensor):
    tensor.sum()


def write(tensor):
    tensor.fill_(1)


ORDERINGS = {
    "wait_event": lambda first, second: second.wait_event(event_on(first)),
    "event.wait": lambda first, second: event_on(first).wait(second),
    "wait_stream": lambda first, second: second.wait_stream(first),
    "stream.synchronize": lambda first, second: first.synchronize(),
    "event.synchronize": lambda first, second: event_on(first).synchronize(),
    "device synchronize": lambda first, second: torch.accelerator.synchronize(first.device),
}


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [(write, read, {"RACE"}), (read, write, {"RACE"}), (write, write, {"RACE"}), (read, read, set())],
)
def test_unordered_accesses_race_unless_both_read(sim, device, earlier, later, expected):
    tensor = settled(1, 2, device=device)
    earlier(tensor)
    with on(torch.Stream(device)):
        later(tensor)
    assert kinds(sim) == expected
    torch.accelerator.synchronize(device)


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_ordered_accesses_are_clean(sim, device, ordering):
    tensor = settled(1, 2, device=device)
    first, second = torch.Stream(device), torch.Stream(device)
    with on(first):
        write(tensor)
    ORDERINGS[ordering](first, second)
    with on(second):
        assert tensor.tolist() == [1, 1]
    assert sim.races() == []


def test_an_event_covers_only_earlier_work(sim, device):
    tensor = settled(1, device=device)
    side = torch.Stream(device)
    side.wait_event(event_on(torch.accelerator.current_stream()))
    write(tensor)
    with on(side):
        tensor.cpu()
    name = f"d0s{side.stream_id}"
    assert sim.races() == [f"RACE aten::copy_ reads on {name} unordered after aten::fill_ on d0s0"]


def test_order_passes_through_another_devices_stream(sim, device):
    tensor = torch.ones(2, device=device)
    middle, last = torch.Stream("sim:1"), torch.Stream(device)
    middle.wait_stream(torch.accelerator.current_stream(device))
    last.wait_stream(middle)
    with on(last):
        tensor.cpu()
    assert sim.races() == []


def test_one_threads_host_wait_orders_every_thread(sim, device):
    tensor = torch.ones(2, device=device)
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.accelerator.current_stream().synchronize).result()
    with on(torch.Stream(device)):
        tensor.cpu()
    assert sim.races() == []


def test_new_memory_belongs_to_the_allocating_stream(sim, device):
    tensor = torch.empty(2, device=device)
    side = torch.Stream(device)
    with on(side):
        write(tensor)
    side.synchronize()
    assert kinds(sim) == {"RACE"}


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        pytest.param(lambda t: t[2:], set(), id="disjoint slice"),
        pytest.param(lambda t: t[1:], {"RACE"}, id="overlapping slice"),
        pytest.param(lambda t: t.view(torch.uint8)[8:], set(), id="disjoint bytes"),
        pytest.param(lambda t: t.view(torch.uint8)[7:], {"RACE"}, id="overlapping bytes"),
        pytest.param(
            lambda t: torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage()),
            {"RACE"},
            id="storage",
        ),
    ],
)
def test_aliases_race_where_their_bytes_overlap(sim, device, alias, expected):
    tensor = torch.zeros(4, device=device)
    torch.accelerator.synchronize(device)
    write(tensor[:2])
    with on(torch.Stream(device)):
        alias(tensor).cpu()
    assert kinds(sim) == expected


def test_a_copy_between_devices_orders_only_their_current_streams(sim, device):
    copy = torch.ones(2, device=device).to("sim:1")
    copy.sum()
    assert sim.races() == []
    with on(torch.Stream("sim:1")):
        copy.cpu()
    assert kinds(sim) == {"RACE"}


@pytest.mark.parametrize(
    ("protect", "expected"),
    [
        pytest.param(lambda tensor, side: None, {"FREE"}, id="nothing"),
        pytest.param(lambda tensor, side: tensor.record_stream(torch.Stream()), {"FREE"}, id="wrong stream"),
        pytest.param(lambda tensor, side: tensor.record_stream(side), set(), id="record_stream"),
        pytest.param(lambda tensor, side: tensor[1:].record_stream(side), set(), id="on a view"),
        pytest.param(lambda _, side: torch.accelerator.current_stream().wait_stream(side), set(), id="wait"),
        pytest.param(lambda tensor, side: side.synchronize(), set(), id="synchronize"),
    ],
)
def test_freeing_memory_that_another_stream_uses(sim, device, protect, expected):
    tensor = settled(1, 2, device=device)
    side = torch.Stream(device)
    with on(side):
        read(tensor)
    protect(tensor, side)
    del tensor
    assert kinds(sim) == expected


def test_record_stream_orders_nothing(sim, device):
    tensor = torch.ones(2, device=device)
    side = torch.Stream(device)
    tensor.record_stream(side)
    with on(side):
        read(tensor)
    assert kinds(sim) == {"RACE"}


def test_a_pinned_slot_holds_poison_until_its_own_copy_finishes(device):
    ring, source = pinned(6), settled(1, 2, 3, 4, device=device)
    stream = torch.accelerator.current_stream()
    ring[:2].copy_(source[:2], non_blocking=True)
    first_copied = event_on(stream)
    ring[2:4].copy_(source[2:], non_blocking=True)
    assert ring.tolist() == [POISON, POISON, POISON, POISON, 0, 0]
    first_copied.synchronize()
    assert ring.tolist() == [1, 2, POISON, POISON, 0, 0]
    stream.synchronize()
    assert ring.tolist() == [1, 2, 3, 4, 0, 0]


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize(
    ("written", "wait", "expected"), [(1, False, {"PINNED"}), (1, True, set()), (2, False, set())]
)
def test_the_host_writing_pinned_memory_under_a_copy(sim, device, to_host, written, wait, expected):
    ring, tensor = pinned(4), settled(1, 2, device=device)
    target, source = (ring[:2], tensor) if to_host else (tensor, ring[:2])
    target.copy_(source, non_blocking=True)
    if wait:
        torch.accelerator.synchronize(device)
    ring[written] = 9
    torch.accelerator.synchronize(device)
    assert kinds(sim) == expected


@pytest.mark.parametrize(("ordered", "expected"), [(True, set()), (False, {"PINNED"})])
def test_streams_handing_pinned_memory_to_each_other(sim, device, ordered, expected):
    slot, source, target = pinned(2), settled(1, 2, device=device), settled(0, 0, device="sim:1")
    slot.copy_(source, non_blocking=True)
    if ordered:
        torch.accelerator.current_stream(1).wait_stream(torch.accelerator.current_stream(0))
    target.copy_(slot, non_blocking=True)
    assert target.tolist() == [1, 2]
    assert kinds(sim) == expected


def test_a_pinned_copy_is_an_access_to_device_memory(sim, device):
    tensor = settled(1, 2, device=device)
    with on(torch.Stream(device)):
        pinned(2).copy_(tensor, non_blocking=True)
    write(tensor)
    assert kinds(sim) == {"RACE"}
    torch.accelerator.synchronize(device)


@pytest.mark.parametrize(("reuse", "expected"), [(True, set()), (False, {"RACE"})])
def test_stream_reuse_hides_a_missing_wait(sim, device, reuse, expected):
    sim.reuse_streams(reuse)
    streams = [torch.Stream(device) for _ in range(33)]
    with on(streams[0]):
        tensor = torch.ones(2, device=device)
    with on(streams[32]):
        tensor.cpu()
    assert kinds(sim) == expected


def test_a_chain_of_hundreds_of_new_streams_is_clean(sim, device):
    tensor = torch.zeros(1, device=device)
    streams = [torch.Stream(device) for _ in range(400)]
    previous = torch.accelerator.current_stream()
    for stream in streams:
        stream.wait_stream(previous)
        with on(stream):
            tensor += 1
        previous = stream
    previous.synchronize()
    assert len({stream.stream_id for stream in streams}) == 400
    assert tensor.item() == 400
    assert sim.races() == []
