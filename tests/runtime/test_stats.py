import pytest
from msgspec import Raw

from covey.protocol import ConfigError, Envelope, encode_envelopes
from covey.runtime import Metric
from covey.runtime.core.counters import MOST_SERIES, Stats, Traffic

PAGES = Metric.counter("pages", "Pages read.", "language")


def test_each_kind_of_metric_keeps_plain_numbers():
    depth, size = Metric.gauge("depth", "Depth."), Metric.histogram("size", "S.", buckets=[10, 1])
    stats = Stats()
    stats.add(PAGES, "en")
    stats.add(PAGES, "en", by=2)
    stats.set(depth, to=7)
    stats.set(depth, to=4)
    for value in (1, 2, 50):
        stats.observe(size, value=value)
    assert stats.table == {PAGES: {("en",): [3]}, depth: {(): [4]}, size: {(): [1, 1, 1, 53]}}


def test_series_past_the_limit_are_counted_together():
    stats = Stats()
    for number in range(MOST_SERIES + 100):
        stats.add(PAGES, f"language {number}")
    stats.add(PAGES, "language 0")
    series = stats.table[PAGES]
    assert len(series) == MOST_SERIES + 1
    assert (series["other",], series["language 0",]) == ([100], [2])


def test_any_value_becomes_a_short_label_of_valid_text():
    stats = Stats()
    for value in (7, 7, "x" * 5000, "\ud800"):
        stats.add(PAGES, value)
    assert stats.table[PAGES] == {("7",): [2], ("x" * 100,): [1], ("?",): [1]}


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Metric.counter("pagesRead", ""), "snake_case"),
        (lambda: Metric.counter("pages_total", ""), "added for you"),
        (lambda: Metric.gauge("pages", "", "fleet"), "cannot be a label"),
        (lambda: Stats().add(PAGES), "one value for each"),
    ],
)
def test_a_mistake_is_named(mistake, said):
    with pytest.raises(ConfigError, match=said):
        mistake()


def test_a_mixed_message_is_counted_by_each_envelopes_type():
    request = Envelope("a", "b", "request", Raw(b'"a long payload"'), 0, "1")
    response = Envelope("a", "b", "response", Raw(b"1"), 0, "2")
    traffic, envelopes = Traffic(), [request, response, request]
    traffic.count(envelopes, encode_envelopes(envelopes))
    assert traffic.envelopes_by_type == {"request": 2, "response": 1}
    assert traffic.bytes_by_type["response"] == len(encode_envelopes([response]))
    assert (traffic.messages, traffic.bytes) == (1, len(encode_envelopes(envelopes)))
