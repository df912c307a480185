"""A callee's queue stays within the sender's limit, and credit always comes back."""

from cudarpc._native.core import CHANNELS, ReceiveWindow, SendWindow, channel_of

from .schedules import Network, each_schedule


def simulate(rng):
    limit = rng.choice([4096, 10_000, 1 << 20])
    sender, receiver, network = SendWindow(limit), ReceiveWindow(limit), Network(rng)
    sizes = [1, limit // 50, limit // 8, limit // 2, limit, 3 * limit]
    unsent = [(rng.randrange(3), rng.randint(1, rng.choice(sizes))) for _ in range(60)]
    queued, unstarted, requeued = [], [], []
    for _ in range(50_000):
        step = rng.randrange(4)
        if step == 0 and unsent and sender.try_take(*unsent[-1]):
            channel, size = request = unsent.pop()
            network.send("caller", "callee", request)
            earlier = sum(each for where, each in unstarted if where == channel)
            assert earlier + size <= limit or earlier < limit // 8
            unstarted.append(request)
        elif step == 1 and (message := network.deliver()):
            queued.append(message[2]) if message[1] == "callee" else sender.give_back(*message[2])
        elif step == 2 and queued:
            channel, size = request = queued.pop(
                rng.randrange(len(queued))
            )  # started or cancelled, in any order
            unstarted.remove(request)
            if report := receiver.dequeued(channel, size):
                network.send("callee", "caller", (channel, report))
            if rng.random() < 0.3:  # it goes on to wait for a batch
                receiver.requeued(channel, size)
                requeued.append(request)
        elif step == 3 and requeued:
            channel, size = requeued.pop(rng.randrange(len(requeued)))
            if report := receiver.dequeued(channel, size):
                network.send("callee", "caller", (channel, report))
        assert min(sender.queued) >= 0
        if not unsent and not unstarted and not requeued:
            assert all(0 <= each < limit // 8 for each in receiver.unreported)
            return
    raise AssertionError("the sender is stuck")


def test_credit_under_delay_and_reordering():
    each_schedule(simulate)


def test_a_full_channel_leaves_the_others_open():
    channels = [channel_of(on_reference, depth) for on_reference in (False, True) for depth in range(8)]
    window = SendWindow(4096)
    assert [window.try_take(channel, 4096) for channel in channels * 2] == [True] * 16 + [False] * 16
    assert channel_of(True, 1000) < CHANNELS
