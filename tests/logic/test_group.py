"""The group's protocol in a simulation. `Story` asserts the invariants after every event."""

import pytest

from cudarpc.agent._group.protocol import coordinator, election, links, verdicts
from tools.simulation.story import Story
from tools.simulation.world import DEAD_AFTER

from .schedules import SCHEDULES, each_schedule


def formed(size, seed=0, hidden=()):
    story = Story(size, seed)
    story.join(hidden)
    return story


def random_life(rng):
    story = formed(rng.randint(3, 24), rng.random())
    dead_ranks, was_cut = [], False
    for step in range(5):
        live = [worker for worker in story.live() if not worker.side]
        if len(live) < 3:
            break
        story.claim(f"name{step % 2}", rng.sample(live, 3))
        victims = rng.choice(
            [live[:1], live[:2], live[: len(live) // 2], rng.sample(live, 1), rng.sample(live, 2)]
        )
        fault = rng.choice(["kill", "kill", "freeze", "partition", "cut", "restart", "call"])
        if fault == "restart" and dead_ranks:
            story.restart(dead_ranks.pop(rng.randrange(len(dead_ranks))))
        elif fault == "cut" and not was_cut:
            story.cut(live[0], rng.choice(live[1:]))
            was_cut = True
        elif fault == "call":
            story.call(10, further=2)
        elif (
            fault in ("kill", "freeze", "partition") and not was_cut
        ):  # with a cut, these may isolate a worker
            getattr(story, fault)(victims)
            dead_ranks += [victim.rank for victim in victims]
        story.find_names()
    live = story.live()
    story.shut_down(calls=5, victims=[] if was_cut else live[: rng.randint(0, 2)])


def test_a_group_agrees_after_every_fault_and_finishes_only_when_idle():
    each_schedule(random_life, SCHEDULES // 16)


def test_the_lowest_ranks_die_at_any_moment_of_joining_that_follows_the_directory():
    def simulate(rng):
        story = Story(12, rng.random())
        workers = [story.start(rank) for rank in range(12)]
        for worker in workers[1:]:
            worker.do(lambda worker=worker: worker.open_session(workers[0], lambda *_: None))
        while not any(worker.node.directory.members for worker in workers[3:]):
            story.world.run(0.0002)
        story.world.run(rng.choice([0, 0.003, 0.03]) * rng.random())
        story.kill(workers[: rng.randint(1, 3)])

    each_schedule(simulate, SCHEDULES // 16)


@pytest.mark.parametrize("rank", [0, 1, 17])
def test_a_death_is_known_at_once_and_a_freeze_within_a_fifth_more_than_dead_after(rank):
    killed, frozen = formed(32), formed(32)
    assert killed.kill([killed.live()[rank]]).seconds < DEAD_AFTER / 10
    victim, start = frozen.live()[rank], frozen.world.now
    frozen.world.freeze([victim])
    frozen.world.run(100, lambda: not any(worker.knows(victim) for worker in frozen.live()))
    assert DEAD_AFTER <= frozen.world.now - start <= 1.2 * DEAD_AFTER


@pytest.mark.parametrize("delay", [0, 0.5, 5])
def test_a_first_call_to_a_host_that_froze_with_the_coordinator_fails_in_time(delay):
    story = formed(32)
    live, world = story.live(), story.world
    world.freeze(live[:8])
    world.run(delay)
    for caller in live[8:]:
        caller.do(lambda caller=caller: caller.call(live[5]))
    assert world.run(100, lambda: not world.calls_under_way) <= 1.2 * DEAD_AFTER


def test_the_link_between_two_hosts_fails_and_a_third_host_keeps_both():
    story = formed(24)
    live = story.live()
    for one in live[:8]:
        for other in live[8:16]:
            story.world.cut(one, other)
    story.cut(live[0], live[8])
    story.claim("name", live[8:10])
    story.shut_down(calls=3)


@pytest.mark.parametrize("hidden", [[0], [1], [3, 4, 5]])
def test_workers_behind_nat_are_called_back_and_only_two_of_them_are_unreachable(hidden):
    story = formed(8, hidden=hidden)
    live = story.live()
    for caller in live:
        for callee in live:
            caller.do(lambda caller=caller, callee=callee: caller.call(callee))
    story.call(0)
    for worker in live:
        expected = {each.id for each in live if each.behind_nat and each is not worker}
        assert worker.unreachable == worker.lost == (expected if worker.behind_nat else set())


def test_a_worker_behind_nat_takes_over():
    story = formed(8, hidden=[1])
    story.kill(story.live()[:1])


def test_the_cost_for_each_worker_does_not_grow_with_the_group():
    def costs(size):
        story = Story(size, seed=1)
        events = [story.join(), story.kill(story.live()[5:6]), story.kill(story.live()[:1])]
        assert story.sessions() < 5
        assert (story.claim("name", story.live()[-1:]), story.find_names()) == (2, 2)
        return [cost.notes + cost.dials for cost in (*events, story.shut_down())]

    assert all(large < 1.5 * small for small, large in zip(costs(40), costs(320), strict=True))


def test_dials_have_a_cap_and_a_backoff(monkeypatch):
    story = formed(40)
    monkeypatch.setattr(links, "DIALS_AT_ONCE", 4)
    caller, *others = story.live()[::-1]
    dials = []

    def dial(entry):
        dials.append((story.world.now, entry.id))
        caller.after(0.01, lambda: caller.node.on_dialled(entry.id, links.DialFailure.BUSY, "busy"))

    caller.dial, caller.send = dial, lambda *_: None
    caller.do(lambda: [caller.call(other) for other in others])
    assert len(dials) == 4
    story.world.run(60)
    times = [time for time, worker in dials if worker == dials[0][1]]
    assert len(times) == 10 and times[-1] - times[-2] > 10 * (times[2] - times[1])


@pytest.mark.parametrize(
    ("owner", "method", "mistake"),
    [
        (verdicts.Verdicts, "_seems_dead", lambda self, worker: self._links.out_of_reach(worker)),
        (verdicts.Verdicts, "_dial", lambda _: None),
        (election.Election, "_find_neighbours", lambda *_: None),
        (coordinator.Coordinator, "_release", lambda *_: None),
        (coordinator.TerminationDetector, "finished", lambda self: self.round > 0),
    ],
)
def test_the_simulation_catches_mistakes(monkeypatch, owner, method, mistake):
    monkeypatch.setattr(owner, method, mistake)
    with pytest.raises(AssertionError):
        each_schedule(random_life)
