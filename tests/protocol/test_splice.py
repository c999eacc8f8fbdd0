from random import Random

from hypothesis import given
from hypothesis import strategies as st

from covey.protocol.splice import splice

texts = st.text("ab", max_size=8).map(lambda text: text.encode() * 20)


@given(texts, texts, texts, texts)
def test_a_splice_holds_only_what_changed_and_can_be_undone(head, was, now, tail):
    old, new = head + was + tail, head + now + tail
    data, change = bytearray(old), splice(old, new)
    undo = change.inverse(data)
    change.apply(data)
    assert data == new
    assert len(change.middle) <= max(len(now), 128)
    undo.apply(data)
    assert data == old


@given(st.lists(st.integers(0, 9), max_size=30), st.lists(st.integers(0, 9), max_size=30))
def test_any_rearrangement_is_reproduced_and_undone(was, now):
    old, new = (b"".join(Random(n).randbytes(n * 60) for n in order) for order in (was, now))
    data, change = bytearray(old), splice(old, new)
    undo = change.inverse(data)
    change.apply(data)
    assert data == new
    undo.apply(data)
    assert data == old
