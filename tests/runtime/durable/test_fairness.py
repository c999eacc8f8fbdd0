"""Who gets the next slot, through random arrivals and departures."""

import random
from collections import Counter

import pytest

from covey.runtime.durable.fairness import AGING, FairQueue, Flow
from covey.runtime.durable.tickets import FIRST


def queue_of(*flows):
    queue = FairQueue()
    for flow in flows:
        queue.add(flow)
    return queue


@pytest.mark.parametrize("seed", range(20))
def test_higher_goes_first_and_nobody_starves(seed):
    chance, queue = random.Random(seed), FairQueue()
    priorities, tenants = chance.sample(range(-5, 6), 3), ["", *"abc"]
    flows = [Flow("m", priority, tenant) for priority in priorities for tenant in tenants]
    passed_over, since_lower = {}, 0
    for _ in range(2000):
        flow = chance.choice(flows)
        if chance.random() < 0.1:
            queue.add(flow)
            passed_over.setdefault(flow, 0)
        elif chance.random() < 0.02:
            queue.discard(flow)
            passed_over.pop(flow, None)
        assert bool(queue) == bool(passed_over)
        if queue:
            picked, since_lower = queue.pick(), since_lower + 1
            assert picked in passed_over
            if picked.priority < max(flow.priority for flow in passed_over):
                assert since_lower >= AGING
                since_lower = 0
            passed_over = {flow: n + 1 for flow, n in passed_over.items()} | {picked: 0}
            assert max(passed_over.values()) <= AGING * len(flows)


def test_a_newcomer_goes_before_a_backlog_and_then_they_share():
    big, small = Flow("m", 0, "big"), Flow("m", 0, "small")
    queue = queue_of(big)
    assert [queue.pick(), queue.pick()] == [big, big]
    queue.add(small)
    assert [queue.pick() for _ in range(4)] == [small, big, small, big]


def test_more_methods_give_a_tenant_no_more_slots_and_its_retries_go_first():
    queue = queue_of(Flow("m", 0, "a"), Flow("n", 0, "a"), Flow("m", 0, "b"))
    assert sorted(Counter(queue.pick() for _ in range(8)).values()) == [2, 2, 4]
    queue.add(retries := Flow("m" + FIRST, 0, "b"))
    assert Counter(queue.pick() for _ in range(8))[retries] == 4
