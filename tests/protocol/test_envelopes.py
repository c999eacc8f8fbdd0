import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from covey.protocol import (
    Envelope,
    Failure,
    InvalidName,
    check_name,
    decode_envelopes,
    encode,
    encode_envelopes,
    json_schema,
    key_token,
)
from covey.protocol.envelope import correlation_ids
from tests.protocol.test_payloads import JSON

GOOD = Envelope("a", "b", "request", Raw(b"1"), 1.5, "id")


@given(st.lists(JSON))
def test_envelopes_survive_the_wire_one_to_a_line(payloads):
    sent = [Envelope("a", "b", "request", Raw(encode(p)), 1.5, "id", "m") for p in payloads]
    lines = encode_envelopes(sent)
    assert decode_envelopes(lines) == (sent, [])
    assert [json.loads(line)["payload"] for line in lines.split(b"\n")[:-1]] == payloads


@given(st.binary().filter(lambda junk: junk.strip() and b"\n" not in junk))
def test_junk_is_refused_and_its_neighbours_are_not(junk):
    line = encode_envelopes([GOOD])
    envelopes, refused = decode_envelopes(line + junk + b"\n" + line)
    assert envelopes == [GOOD, GOOD] and len(refused) == 1


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3))))
def test_a_damaged_envelope_is_read_or_refused_and_spares_the_next(edits):
    line = encode_envelopes([GOOD])
    damaged = bytearray(line)
    for at, length, text in edits:
        damaged[at % len(line) : at % len(line) + length] = text
    envelopes, refused = decode_envelopes(bytes(damaged) + b"\n" + line)
    assert envelopes[-1] == GOOD and all("one JSON object a line" in str(e) for e in refused)


def test_unknown_fields_are_ignored_and_the_schema_agrees():
    fields = json.loads(encode_envelopes([GOOD])) | {"from_the_future": True}
    assert decode_envelopes(json.dumps(fields).encode()) == ([GOOD], [])
    jsonschema.validate(fields, json_schema())
    del fields["sender"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(fields, json_schema())


def test_any_exception_can_be_sent():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    assert len(encode(Failure.of(ValueError("\udcff" * 10**6), raised=True))) < 300_000
    assert Failure.of(Unprintable()).type == "Unprintable"


@pytest.mark.parametrize("name", ["", "a.b", "a b", "*", ">", "a\n", "é", "x" * 65, None])
def test_a_name_that_would_change_a_subject_is_refused(name):
    with pytest.raises(InvalidName, match="Use 1 to 64 characters"):
        check_name(name, "method")


@given(st.text(), st.text())
def test_different_texts_get_different_single_tokens(a, b):
    assert (key_token(a) == key_token(b)) == (a == b)
    assert not set(key_token(a)) & set(".*> \n")


def test_no_id_looks_like_an_option_on_a_command_line():
    assert all(next(correlation_ids()).isalnum() for _ in range(1000))
