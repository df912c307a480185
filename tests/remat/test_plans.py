"""Planning from a step's trace, and following the plan: pure, with no tensors."""

from unittest.mock import Mock

import pytest

from tests.internals import Drop, Dtr, Eviction, Plan, Planned, Run, Simulation, plan, steps
from tests.remat.invariants import check_invariants, records

UNIT = 1 << 16
BUDGET = 8 * UNIT


def value(*inputs, cost=1.0, name="op", **options):
    return Run(name, inputs, (UNIT,), cost=cost, **options)


def use(*numbers):
    return Run("use", numbers)


def training_step(first=0, layers=16, odd_one=None):
    """A chain whose backward pass reads each link. Its values are numbered from `first`."""
    trace = [value()]
    for n in range(1, layers):
        trace.append(value(first + n - 1, cost=1 + 7 * n % 5, name="odd" if n == odd_one else "op"))
    gradient = ()
    for count, n in enumerate(reversed(range(layers))):
        trace += [value(first + n, *gradient, replayable=False, backward=True), Drop(first + n)]
        trace += map(Drop, gradient)
        gradient = (first + layers + count,)
    return [*trace, *map(Drop, gradient)]


class Trainer:
    def __init__(self):
        self.simulation = Simulation()
        self.pool = self.simulation.pool
        self.pool.set_budget(BUDGET, Planned(self.pool, BUDGET))

    def step(self, **options):
        """The evictions that were planned, those that were not, and the cost of what was recomputed."""
        residence, replayer = self.pool.residence, self.pool.replayer
        residence.evictions = residence.planned_evictions = 0
        before = replayer.recomputed_cost
        self.simulation.run(training_step(len(self.simulation.values), **options))
        check_invariants(self.pool, real=False)
        assert residence.peak_bytes <= BUDGET
        planned = residence.planned_evictions
        return planned, residence.evictions - planned, replayer.recomputed_cost - before


class TestPlanner:
    def test_what_is_needed_last_goes_however_fresh_it_is(self):
        trace = [value(), value(), value(), use(2), value(), use(0), use(1), Drop(3), use(2)]
        assert plan(trace, 3 * UNIT)[:2] == ([Eviction(during=4, maker=2, output=0)], 1.0)

    def test_what_is_never_needed_again_goes_however_much_it_cost(self):
        trace = [value(), value(cost=1e9), value(), use(0)]
        assert plan(trace, 2 * UNIT)[:2] == ([Eviction(2, 1, 0)], 0.0)

    def test_an_input_that_will_be_gone_by_then_counts(self):
        trace = [
            value(cost=100),
            value(0),
            value(cost=5),
            use(0, 1, 2),
            value(0),
            Drop(0),
            Drop(3),
            use(1, 2),
        ]
        assert plan(trace, 3 * UNIT)[:2] == ([Eviction(4, 2, 0)], 5.0)

    def test_a_trace_that_does_not_fit_has_no_plan(self):
        assert plan([value(), value(), value(0, 1)], 2 * UNIT) is None

    @pytest.mark.parametrize("units", range(4, 16))
    def test_a_plan_is_never_worse_than_dtr(self, units):
        online = Simulation(units * UNIT, Dtr())
        online.run(training_step())
        assert plan(training_step(), units * UNIT).recomputed_cost <= online.pool.replayer.recomputed_cost


class TestFollowing:
    def test_from_the_third_step_on_nothing_is_searched_for(self):
        trainer, expected = Trainer(), plan(training_step(), BUDGET)
        first, second, *later = (trainer.step() for _ in range(5))
        assert first[0] == second[0] == 0 and first[1] > 0
        assert later == [(len(expected.evictions), 0, expected.recomputed_cost)] * 3
        assert expected.recomputed_cost < first[2]
        assert records(trainer.pool) == 0

    @pytest.mark.parametrize("odd_one", [1, 8, 9, 13])
    def test_the_plan_is_left_at_the_first_call_that_differs_and_kept_for_later(self, odd_one):
        trainer = Trainer()
        usual = [trainer.step() for _ in range(3)][-1]
        planned, online, _ = trainer.step(odd_one=odd_one)
        assert planned == sum(each.during < odd_one for each in plan(training_step(), BUDGET).evictions)
        assert online > 0
        assert trainer.step() == usual

    def test_steps_that_take_turns_get_a_plan_each(self):
        trainer = Trainer()
        rounds = [[trainer.step(odd_one=n) for n in (None, 3, 5)] for _ in range(3)]
        assert all(planned > 0 and online == 0 for planned, online, _ in rounds[-1])

    def test_steps_that_never_repeat_are_never_planned(self, monkeypatch):
        monkeypatch.setattr(steps, "plan", None)
        trainer = Trainer()
        assert all(trainer.step(layers=layers)[0] == 0 for layers in range(10, 30))

    def test_more_constants_call_for_another_plan(self):
        trainer = Trainer()
        roomy = [trainer.step() for _ in range(3)][-1]
        trainer.simulation.run([value(replayable=False, backward=True)])
        first, _, third = (trainer.step() for _ in range(3))
        assert first[0] == 0 and third[0] > roomy[0] and third[1] == 0

    def test_a_plan_that_does_worse_than_dtr_is_given_up(self, monkeypatch):
        foolish = [Eviction(during, during - 2, 0) for during in range(9, 17)]
        monkeypatch.setattr(steps, "plan", lambda *_: Plan(foolish, 0.0))
        trainer = Trainer()
        _, online, planned, after = (trainer.step() for _ in range(4))
        assert planned[0] > 0 and planned[2] > online[2] and after == online

    def test_an_interrupt_while_planning_loses_nothing(self, monkeypatch):
        trainer = Trainer()
        trainer.step(), trainer.step()
        monkeypatch.setattr(steps, "plan", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
        check_invariants(trainer.pool, real=False)

    def test_passes_that_are_mixed_cost_no_more_for_each_call_among_many_values(self, monkeypatch):
        simulation, count = Simulation(), 1000
        simulation.pool.set_budget(count * UNIT, Planned(simulation.pool, count * UNIT))
        simulation.run([value()] * count)
        updated, update = [], Dtr.update
        monkeypatch.setattr(Dtr, "update", lambda policy, each: (updated.append(each), update(policy, each)))
        simulation.run([value(), value(replayable=False, backward=True)] * 200)
        assert 400 < len(updated) < 400 * 15

    def test_a_step_that_is_too_long_is_not_recorded(self, monkeypatch):
        monkeypatch.setattr(steps, "MAX_CALLS", 25)
        trainer = Trainer()
        assert all(trainer.step()[0] == 0 for _ in range(4))
        assert [trainer.step(layers=12) for _ in range(3)][-1][1] == 0
