"""The cutting of buckets and the schedule of relays, over many seeds."""

import collections
import itertools
import random

import torch

from tests.internals import WINDOW, Box, Schedule, fill_buckets


def test_buckets_hold_each_element_once_and_are_full():
    for seed in range(200):
        rng = random.Random(seed)
        shapes = [tuple(rng.choice([0, 1, 1, 2, 5, 17]) for _ in range(rng.randrange(4))) for _ in range(6)]
        boxes = [Box(tuple(rng.randrange(3) for _ in shape), shape) for shape in shapes]
        counts, capacity = [torch.zeros(shape) for shape in shapes], rng.choice([64, 256, 1024])
        buckets = list(fill_buckets(((n, box, 2 ** (n % 5)) for n, box in enumerate(boxes)), capacity))
        for bucket in buckets:
            end = 0
            for piece in bucket:
                part = piece.box.view(counts[piece.weight], boxes[piece.weight])
                part += 1
                assert piece.offset >= end and piece.offset % 16 == 0
                assert piece.nbytes == part.numel() * 2 ** (piece.weight % 5)
                end = piece.offset + piece.nbytes
            assert capacity - 16 < end <= capacity or (bucket is buckets[-1] and end <= capacity), seed
        assert all((each == 1).all() for each in counts), seed


def test_a_box_is_a_run_exactly_if_its_elements_follow_one_another():
    held, places = Box((1, 0, 2), (2, 3, 2)), torch.arange(12).view(2, 3, 2)
    for start in itertools.product(range(4), repeat=3):
        for shape in itertools.product(range(1, 4), repeat=3):
            box = Box(start, shape)
            own = box.view(places, held).flatten().tolist() if box.overlap(held) == box else []
            is_run = bool(own) and own == list(range(own[0], own[-1] + 1))
            assert box.run_in(held) == (own[0] if is_run else None), box


def test_every_live_target_gets_every_bucket_and_the_source_sends_little():
    for seed in range(300):
        rng, buckets = random.Random(seed), 20
        near, far = list(range(rng.randrange(3))), list(range(10, 10 + rng.randrange(12)))
        schedule, dead, noticed = Schedule(buckets, near, far), set(), set()
        has, under_way, sent = collections.defaultdict(list), [], collections.Counter()
        while not schedule.finished():
            for delivery in schedule.due():
                assert schedule.oldest <= delivery.bucket < schedule.oldest + WINDOW
                assert delivery.relay is None or delivery.bucket in has[delivery.relay]
                sent[delivery.relay] += delivery.target in far
                under_way.append(delivery)
            if len(dead) < 2 and near + far and rng.random() < 0.01:
                dead.add(rng.choice(near + far))
            if dead - noticed and (not under_way or rng.random() < 0.2):
                noticed.add(target := min(dead - noticed))
                schedule.drop(target)
                continue
            delivery = under_way.pop(rng.randrange(len(under_way)))
            if delivery.target not in dead and delivery.relay in dead:
                schedule.missed(delivery)
            elif delivery.target not in dead:
                has[delivery.target].append(delivery.bucket)
                schedule.arrived(delivery)
        assert all(sorted(has[target]) == list(range(buckets)) for target in {*near, *far} - dead), seed
        assert sent.pop(None, 0) <= buckets + 2 * WINDOW * len(dead), seed
        assert dead or max(sent.values(), default=0) <= 2 * buckets, seed
