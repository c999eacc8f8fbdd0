from hypothesis import given
from hypothesis import strategies as st

from covey.runtime.bus.parsing import MessageParser

BODIES = st.lists(st.sampled_from([b"\r", b"\n", b"MSG a 1 2", b"x"])).map(b"".join)
HEADERS = st.sampled_from([b"", b"NATS/1.0 503\r\n\r\n"])


@given(st.lists(st.none() | st.tuples(HEADERS, BODIES)), st.integers(1, 60))
def test_messages_are_the_same_wherever_the_socket_cuts_them(sent, step):
    stream, expected, got = b"", [], []
    for headers, body in (item or (None, None) for item in sent):
        if body is None:
            stream += b"PING\r\n"
            expected.append(b"PING\r\n")
            continue
        line = b"HMSG a 1 b %d" % len(headers) if headers else b"MSG a 1 b"
        stream += b"%b %d\r\n%b%b\r\n" % (line, len(headers + body), headers, body)
        expected.append((line.split()[:4], headers, body))
    parser = MessageParser(lambda *message: got.append(message), got.append)
    for at in range(0, len(stream), step):
        parser.feed(stream[at : at + step])
    assert got == expected
