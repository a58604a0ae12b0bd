import random
from itertools import product

import pytest

from mpcore.pipeline.schedule import Pass, forward_only, most_in_flight, one_f_one_b
from mpcore.pipeline.simulator import Exchange, program, simulate
from mpcore.pipeline.step import micro_batching

SIZES = [(pp, chunks, n) for pp, chunks, n in product(range(1, 7), range(1, 4), range(1, 15)) if pp > 1 or chunks == 1]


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
                    source = (step.stage + (1 if step.backward else -1)) % len(queues)
                    order.setdefault(("receive", rank, source), []).append(step)
                sent.update(action.sends)
                received.update(action.receives)
                if not (received.issuperset(action.sends) and sent.issuperset(action.receives)):
                    continue
            del queue[:1]
        assert (sum(map(len, queues)), len(sent), len(received)) != before, "deadlock"
    # Messages have no tags, so each pair of ranks must post them in the same order.
    assert all(order["receive", *pair] == steps for (kind, *pair), steps in order.items() if kind == "send")


@pytest.mark.parametrize("training", [True, False])
def test_every_schedule_is_complete_and_free_of_deadlock(training):
    for pp, chunks, count in SIZES:
        stages = pp * chunks
        schedule = one_f_one_b(pp, chunks, count) if training else forward_only(one_f_one_b(pp, chunks, count))
        programs = [program(schedule, stages, rank) for rank in range(pp)]
        for rank, actions in enumerate(programs):
            passes = [action for action in actions if isinstance(action, Pass)]
            assert passes == schedule[rank]
            assert sorted(passes) == list(product(range(1 + training), range(rank, stages, pp), range(count)))
            for at, action in enumerate(actions):
                if isinstance(action, Exchange):
                    assert all(step.source(stages) in actions[:at] for step in action.sends)
                    assert all(step in actions[at:] for step in action.receives)
        run_with_blocking_messages(programs)


@pytest.mark.parametrize(("pp", "chunks", "count"), [(4, 1, 8), (4, 1, 5), (8, 1, 1), (2, 2, 4), (4, 3, 8), (4, 2, 10)])
def test_the_bubble_is_the_textbook_one(pp, chunks, count):
    spans = simulate(one_f_one_b(pp, chunks, count), pp * chunks)
    assert max(span.end for span in spans.values()) == 3 * (count * chunks + pp - 1)


def test_1f1b_keeps_at_most_one_micro_batch_for_each_later_stage():
    schedule = one_f_one_b(4, 1, 100)
    assert [most_in_flight(passes, dict.fromkeys(range(4), 1)) for passes in schedule] == [4, 3, 2, 1]


def test_the_simulator_finds_a_deadlock():
    schedule = one_f_one_b(2, 1, 2)
    schedule[1].reverse()
    with pytest.raises(ValueError, match="deadlocks"):
        simulate(schedule, 2)


def test_micro_batches_hold_the_rows_with_little_filler():
    generator = random.Random(0)
    for rows, limit in ((generator.randint(1, 99), generator.randint(1, 20)) for _ in range(200)):
        count, size = micro_batching(rows, limit)
        assert size <= limit and rows <= count * size < rows + count and (count - 1) * limit < rows
