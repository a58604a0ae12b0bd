import random
from graphlib import TopologicalSorter
from itertools import accumulate, product

import pytest

from mpcore.pipeline.executor import _OPEN_EXCHANGES
from mpcore.pipeline.picture import picture
from mpcore.pipeline.schedule import (
    Kind,
    Pass,
    deferring_stages,
    forward_only,
    make_schedule,
    most_in_flight,
    shortened,
)
from mpcore.pipeline.simulator import Cost, Exchange, duration, program, simulate, step_time
from mpcore.pipeline.step import micro_batching

SIZES = [(pp, chunks, n) for pp, chunks, n in product(range(1, 7), range(1, 4), range(1, 15)) if pp > 1 or chunks == 1]
NAMES = ["1f1b", "zero_bubble"]


def source_of(step):
    return step._replace(stage=step.stage + (1 if step.kind == Kind.BACKWARD else -1))


def idle(name, pp, chunks, count):
    return duration(simulate(make_schedule(name, pp, chunks, count), [Cost()] * pp * chunks)) - 3 * count * chunks


def peak_of(passes, sizes, deferred_sizes):
    """By stage, a micro batch leaves `sizes` until its backward pass, and `deferred_sizes` until its weight pass."""
    deferring = deferring_stages(passes)
    kept = [size * (stage in deferring) for stage, size in enumerate(deferred_sizes)]
    return max(accumulate((sizes[at], kept[at] - sizes[at], -kept[at])[kind] for kind, at, _ in passes))


def run_with_blocking_messages(programs):
    """NCCL at its strictest: a rank stays in an exchange until the peer of each message has reached it too."""
    queues = [list(actions) for actions in programs]
    sent, received, order = set(), set(), {}
    while any(queues):
        before = sum(map(len, queues)), len(sent), len(received)
        for rank, queue in enumerate(queues):
            if queue and isinstance(action := queue[0], Exchange):
                for step in set(action.sends) - sent:
                    order.setdefault(("send", step.stage % len(queues), rank), []).append(step)
                for step in [step for step in action.receives if step not in received]:
                    source = source_of(step).stage % len(queues)
                    order.setdefault(("receive", rank, source), []).append(step)
                sent.update(action.sends)
                received.update(action.receives)
                if not (received.issuperset(action.sends) and sent.issuperset(action.receives)):
                    continue
            del queue[:1]
        assert (sum(map(len, queues)), len(sent), len(received)) != before, "deadlock"
    # Messages have no tags, so each pair of ranks must post them in the same order.
    assert all(order["receive", *pair] == steps for (kind, *pair), steps in order.items() if kind == "send")


def time_on_streams(programs, costs, latency):
    """A rank computes on one stream and runs its exchanges on another, in order. A message needs both of its ends."""
    after = {}  # for each event, its duration and the events that it follows
    for rank, actions in enumerate(programs):
        computed, ends = None, [None] * (_OPEN_EXCHANGES + 1)
        deferring = deferring_stages([action for action in actions if isinstance(action, Pass)])
        for action in actions:
            if isinstance(action, Pass):
                whole = action.kind == Kind.BACKWARD and action.stage not in deferring
                time = costs[action.stage][action.kind] + whole * costs[action.stage].weight_gradient
                after[action], computed = (time, [computed, ("taken", action), ends[-_OPEN_EXCHANGES - 1]]), action
                continue
            start, end = ("start", rank, id(action)), ("end", rank, id(action))
            after[start] = (0, [computed, ends[-1]])
            ends.append(end)
            after[end] = (0, [("moved", step) for step in action.sends + action.receives])
            for step in action.sends + action.receives:
                after.setdefault(("moved", step), (latency, []))[1].append(start)
            after.update({("taken", step): (0, [end]) for step in action.receives})
    ends = {}
    for event in TopologicalSorter({event: earlier for event, (_, earlier) in after.items()}).static_order():
        time, earlier = after.get(event, (0, []))
        ends[event] = time + max((ends[other] for other in earlier), default=0)
    return max(ends.values())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_every_schedule_is_complete_and_free_of_deadlock(name, training):
    for pp, chunks, count in SIZES:
        stages, schedule = pp * chunks, make_schedule(name, pp, chunks, count)
        schedule = schedule if training else forward_only(schedule)
        programs = [program(schedule, stages, rank) for rank in range(pp)]
        for rank, actions in enumerate(programs):
            passes = [action for action in actions if isinstance(action, Pass)]
            assert passes == schedule[rank]
            kinds = 1 if not training else 2 if name == "1f1b" else 3
            everything = product(range(kinds), range(rank, stages, pp), range(count))
            assert sorted(passes) == [step for step in everything if step[:2] != (Kind.WEIGHT, 0)]
            # A stage's gradients are final after its last micro batch, whatever the kind of pass.
            assert sorted(passes) == sorted(passes, key=lambda step: step[:2])
            place = {step: at for at, step in enumerate(actions) if isinstance(step, Pass)}
            for at, action in enumerate(actions):
                if isinstance(action, Exchange):
                    assert all(place[source_of(step)] < at for step in action.sends)
                    assert all(place[step] > at for step in action.receives)
        run_with_blocking_messages(programs)


@pytest.mark.parametrize(
    ("pp", "chunks", "count"), [(4, 1, 8), (4, 1, 5), (2, 2, 4), (4, 3, 8), (4, 2, 9), (8, 2, 100)]
)
def test_the_bubbles_are_the_textbook_ones(pp, chunks, count):
    assert idle("1f1b", pp, chunks, count) == 3 * (pp - 1)
    assert idle("zero_bubble", pp, chunks, count) == pp - 1


@pytest.mark.parametrize(("pp", "chunks"), list(product([4, 8], [1, 2, 4])))
def test_zero_bubble_idles_a_third_as_long_with_pp_micro_batches_on_a_rank(pp, chunks):
    for count in range(pp, 4 * pp + 1, 1 if chunks == 1 else pp):
        assert 3 * idle("zero_bubble", pp, chunks, count) <= idle("1f1b", pp, chunks, count)
        for passes in make_schedule("zero_bubble", pp, chunks, count):
            assert most_in_flight(passes) <= pp * chunks


@pytest.mark.parametrize("cost", [Cost(), Cost(1, 1.35, 0.85), Cost(1, 2.2, 0.85)])
@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_messages_holds_up_no_computation(name, cost):
    """Against the simulator, where each message leaves when it is ready."""
    for pp, chunks in product([4, 8], [1, 2]):
        schedule, stages = make_schedule(name, pp, chunks, 32), pp * chunks
        programs = [program(schedule, stages, rank) for rank in range(pp)]
        ideal = duration(simulate(schedule, [cost] * stages, latency=0.2))
        assert ideal - 1e-6 <= time_on_streams(programs, [cost] * stages, latency=0.2) <= 1.03 * ideal


def test_what_ranks_keep():
    assert [*map(most_in_flight, make_schedule("1f1b", 4, 1, 100))] == [4, 3, 2, 1]
    # Rank r has r weight passes waiting, and one more just after a backward pass.
    schedule = make_schedule("zero_bubble", 4, 1, 100)
    assert [peak_of(passes, [10] * 4, [1] * 4) for passes in schedule] == [40, 31, 22, 13]
    assert [peak_of(passes, [1] * 4, [10] * 4) for passes in schedule] == [4, 22, 31, 40]


@pytest.mark.parametrize("name", NAMES)
def test_a_shortened_schedule_tells_the_peak_and_the_time_of_the_whole(name):
    generator = random.Random(0)
    for pp, chunks, count in product([2, 3, 4, 8], [1, 2, 3], [5, 11, 17, 19, 26, 48, 67]):
        sizes, deferred, layers = ([generator.randint(3, top) for _ in range(pp * chunks)] for top in (9, 19, 4))
        whole, short = (make_schedule(name, pp, chunks, n) for n in (count, shortened(pp, chunks, count)))
        for all_passes, few_passes in zip(whole, short, strict=True):
            assert peak_of(few_passes, sizes, deferred) == peak_of(all_passes, sizes, deferred)
        costs = [Cost(n, 1.3 * n, 0.8 * n) for n in layers]
        assert step_time(name, pp, count, costs, 0.3) == pytest.approx(duration(simulate(whole, costs, 0.3)), rel=0.02)
    assert shortened(8, 1, 1000) == shortened(8, 4, 1000) == 16


def test_the_simulator_finds_a_deadlock():
    schedule = make_schedule("1f1b", 2, 1, 2)
    schedule[1].reverse()
    with pytest.raises(ValueError, match="deadlocks"):
        simulate(schedule, [Cost()] * 2)


def test_the_picture():
    assert picture(make_schedule("zero_bubble", 2, 1, 3), [Cost()] * 2).splitlines()[:2] == [
        "rank 0 Ff.BBFbbBB",
        "rank 1 .FBfbWFBwW",
    ]
    lines = picture(make_schedule("1f1b", 64, 2, 128), [Cost(0.01, 0.02, 0.01)] * 128).splitlines()
    assert len(lines) == 17 and max(map(len, lines)) <= 100 and lines[-2].startswith("rank 63 .")


def test_micro_batches_hold_the_rows_with_little_filler():
    generator = random.Random(0)
    for rows, limit in ((generator.randint(1, 99), generator.randint(1, 20)) for _ in range(200)):
        count, size = micro_batching(rows, limit)
        assert size <= limit and rows <= count * size < rows + count and (count - 1) * limit < rows
