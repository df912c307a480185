"""The policies on their own: pure, on traces, with no tensors."""

import random

import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.internals import (
    SAMPLE_SIZE,
    SMALL_BYTES,
    Coop,
    Drop,
    Dtr,
    OpCall,
    Recorder,
    Run,
    Simulation,
    Value,
)
from tests.remat.invariants import check_invariants, cpu_pool, records
from tests.remat.support import block, on_remat

UNIT = 1 << 16


def make(name, budget):
    return Coop(budget) if name == "coop" else Dtr()


def simulate(policy, units, trace):
    simulation = Simulation(units * UNIT, make(policy, units * UNIT))
    simulation.run(trace)
    check_invariants(simulation.pool, real=False)
    return simulation


def value(units=1, *, cost=1.0, inputs=(), **options):
    return Run("op", inputs, (units * UNIT,), cost=cost, **options)


def missing(simulation):
    return [number for number, each in enumerate(simulation.values) if each.held and not each.resident]


def use(*numbers):
    return Run("use", numbers)


class TestBoth:
    def test_the_cheapest_goes(self, policy):
        trace = [value(cost=9), value(cost=1), value(cost=9), use(0, 1, 2), value()]
        assert missing(simulate(policy, 3, trace)) == [1]

    def test_small_values_leave_room_for_large_ones(self, policy):
        sizes = [SMALL_BYTES] * 100 + [2 * SMALL_BYTES] * 100
        chain = [Run("op", (n - 1,) if n else (), (size,), cost=1.0) for n, size in enumerate(sizes)]
        backward = [event for n in reversed(range(200)) for event in (use(n), Drop(n))]
        assert simulate(policy, 12, chain + backward).pool.replayer.recomputations <= 2 * len(chain)

    def test_the_stalest_goes(self, policy):
        assert missing(simulate(policy, 3, [value(), value(), value(), use(0), use(2), value()])) == [1]

    def test_evicted_neighbours_count_however_far_away(self, policy):
        chain = [value(cost=100), value(inputs=(0,)), Drop(0), value(inputs=(1,)), Drop(1)]
        trace = [*chain, value(cost=20), use(2, 3), value()]
        assert missing(simulate(policy, 2, trace)) == [3]

    def test_a_neighbour_that_is_back_stops_counting(self, policy):
        simulation = simulate(policy, 3, [value(cost=100), value(inputs=(0,)), value(cost=20)])
        simulation.pool.residence.evict(simulation.values[0])
        simulation.run([use(0, 1, 2), value()])
        assert missing(simulation) == [1]

    @pytest.mark.parametrize("seed", range(10))
    def test_random_traces_keep_the_invariants(self, policy, seed):
        rng, held = random.Random(seed), []
        simulation = simulate(policy, 24, [])
        for _ in range(300):
            inputs = tuple(rng.sample(held, min(len(held), rng.randint(0, 2))))
            if len(held) > 20 or (held and rng.random() < 0.25):
                event = Drop(held.pop(rng.randrange(len(held))))
            elif inputs and rng.random() < 0.3:
                event = Run("write", inputs, writes=inputs[:1])
            else:
                sizes = tuple(rng.randint(1, 3 * UNIT) for _ in range(rng.randint(1, 2)))
                event = Run("op", inputs, sizes, cost=rng.random(), replayable=rng.random() < 0.9)
            count = len(simulation.values)
            try:
                simulation.run([event])
            except remat.BudgetError as error:
                assert error.needed_bytes + error.pinned_bytes > error.budget
            held += range(count, len(simulation.values))
            check_invariants(simulation.pool, real=False)
        assert simulation.pool.residence.peak_bytes <= 24 * UNIT and simulation.pool.residence.evictions
        simulation.run([Drop(number) for number in held])
        assert records(simulation.pool) == 0

    def test_a_recorded_trace_gives_the_counts_of_the_real_run(self, policy):
        remat.set_budget(8 * UNIT, policy=policy)
        cpu_pool().observer = recorder = Recorder(cpu_pool())
        layers = (layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.ReLU(inplace=True)))
        on_remat(nn.Sequential(*layers))(on_remat(block().view(-1, 32))).sum().backward()
        pool, stats = simulate(policy, 8, recorder.trace).pool, remat.stats()
        assert stats.recomputations > 0
        assert (pool.replayer.recomputations, pool.residence.evictions, pool.residence.peak_bytes) == (
            stats.recomputations, stats.evictions, stats.peak_bytes,
        )  # fmt: skip


class TestDtr:
    def test_the_largest_goes(self):
        assert missing(simulate("dtr", 4, [value(), value(2), value(), use(0, 1, 2), value()])) == [1]

    @pytest.mark.parametrize("count", [100, 10_000])
    def test_it_looks_at_a_fixed_number_of_values(self, count):
        policy, looked_at = Dtr(), []

        class Spied(Value):
            locks = property(looked_at.append, lambda *_: None)

        for _ in range(count):
            candidate = Spied(UNIT)
            candidate.resident, candidate.recipe = True, OpCall("op", [])
            policy.update(candidate)
        assert len(policy.choose_victims(UNIT, count)) == 1
        assert len(looked_at) == SAMPLE_SIZE

    def test_it_finds_the_one_value_that_is_not_in_use(self):
        trace = [*[value()] * 2000, value(inputs=tuple(range(1, 2000)))]
        assert missing(simulate("dtr", 2000, trace)) == [0]


class TestCoop:
    def addresses(self, simulation):
        return [None if each.address is None else each.address // UNIT for each in simulation.values]

    def test_expensive_and_cheap_outputs_go_to_opposite_ends(self):
        trace = [value(expensive=True), value(), value(expensive=True), value(2)]
        assert self.addresses(simulate("coop", 8, trace)) == [0, 7, 1, 5]

    def test_it_evicts_neighbours_where_dtr_evicts_the_cheapest(self):
        trace = [*(value(cost=cost) for cost in (1, 50, 3, 4, 50, 1)), use(*range(6)), value(2)]
        assert missing(simulate("coop", 6, trace)) == [2, 3]
        assert missing(simulate("dtr", 6, trace)) == [0, 5]

    def test_free_blocks_cost_nothing(self):
        trace = [*(value(cost=cost) for cost in (2, 2, 50, 3, 9)), Drop(4), use(0, 1, 2, 3), value(2)]
        assert missing(simulate("coop", 5, trace)) == [3]

    def test_a_pinned_value_restarts_the_window(self):
        simulation = simulate("coop", 5, [value(cost=cost) for cost in (1, 1, 1, 8, 9)])
        simulation.pool.set_pinned(simulation.values[1], True)
        simulation.run([use(*range(5)), value(2)])
        assert missing(simulation) == [2, 3]

    def test_an_in_place_call_keeps_its_block_and_the_old_value_its_recipe(self):
        trace = [value(), value(inputs=(0,)), Run("write", (0,), writes=(0,))]
        simulation = simulate("coop", 3, trace)
        assert self.addresses(simulation) == [2, 1] and simulation.pool.residence.nbytes == 2 * UNIT
        simulation.pool.residence.evict(simulation.values[1])
        simulation.run([use(1)])
        assert simulation.pool.replayer.recomputations == 2

    def test_small_values_live_apart(self):
        trace = [Run("op", sizes=(SMALL_BYTES, SMALL_BYTES + 1))]
        assert [each.address is None for each in simulate("coop", 1, trace).values] == [True, False]

    @pytest.mark.parametrize("seed", range(20))
    def test_the_window_is_the_cheapest_of_all_runs(self, seed):
        rng = random.Random(seed)
        blocks = [(rng.randint(1, 3), rng.random()) for _ in range(12)]
        trace = [*(value(units, cost=cost) for units, cost in blocks), use(*range(12)), value(5)]
        chosen = missing(simulate("coop", sum(units for units, _ in blocks), trace))
        runs = [range(start, end) for start in range(12) for end in range(start + 1, 13)]
        large_enough = [run for run in runs if sum(blocks[n][0] for n in run) >= 5]
        assert chosen == [*min(large_enough, key=lambda run: sum(blocks[n][1] for n in run))]


def test_real_tensors_lie_in_coops_one_arena():
    remat.set_budget(4 * UNIT, policy="coop")
    x = on_remat(block())
    held = [x, *(torch.add(x, n) for n in range(3))]
    pointers = sorted(value.data.storage.data_ptr() for value in cpu_pool().residence.values)
    assert [pointer - pointers[0] for pointer in pointers] == [n * UNIT for n in range(len(held))]
