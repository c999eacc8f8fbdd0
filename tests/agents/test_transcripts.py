"""A thread's whole story: what a reader gets, and what the model is told of it."""

import asyncio

import pytest

from covey.agents import Ask, Attachment, ModelAgent, Supervisor, transcript
from covey.agents.chat import Asked, Reported, TextWritten, Withdrawn, load_attachment
from covey.gateway import dialogue
from covey.protocol import InvalidPayload, LimitExceeded
from covey.runtime import Agent
from covey.workflows import RunCancelled, Runs, ThreadTaken
from tests.agents.provider import Broken, Error, Saying, call
from tests.agents.talking import PNG, add, answer, ask, listen, of
from tests.support import eventually


async def test_a_transcript_has_each_thing_once_and_in_order(start_fleet, provider):
    clerk = ModelAgent("clerk", tools=[add], approval="add", **provider.options)
    provider.script = [
        {"next": "clerk", "message": "Add."},
        Saying("Let me add.", call("add", a=1, b=2)),
        Error(400, message="Down."),
        Broken('{"next": "finish", "message": "Wrong start'),
        {"next": "finish", "message": "It is three."},
    ]
    async with start_fleet(Supervisor("lead", workers="clerk", **provider.options), clerk) as fleet:
        await answer(fleet, "lead", await ask(fleet, "lead", "1 + 2?", thread="t"), True)
        entries = await transcript(fleet, "t")
    tags = [type(entry).__struct_config__.tag for entry in entries]
    expected = "question handoff token pause answer tool_call tool_result report token reply"
    assert [tag for tag in tags if tag != "usage"] == expected.split()
    assert [token.text for token in of(TextWritten, entries)] == ["Let me add.", "It is three."]
    assert "Down." in of(Reported, entries)[0].report.problem and entries[0].text == "1 + 2?"


async def test_the_model_hears_of_questions_that_were_cancelled_withdrawn_or_stopped(
    start_fleet, provider
):
    agent = ModelAgent("helper", tools=[add], approval="add", max_steps=1, **provider.options)
    provider.script = [asyncio.Future(), call("add", a=1, b=2), call("absent"), "Fine."]
    async with start_fleet(agent) as fleet:
        first = asyncio.ensure_future(listen(fleet, "helper", "First.", thread="t"))
        await eventually(lambda: provider.requests)
        await Runs(fleet).cancel("t")
        with pytest.raises(RunCancelled):
            await first
        (pause,) = (await ask(fleet, "helper", "Second.", thread="t")).pauses
        events = await listen(fleet, "helper", "Third.", thread="t")
        await ask(fleet, "helper", "Try again.", thread="t")
        entries = await transcript(fleet, "t")
    assert events[0] == Withdrawn([pause.id], agent="helper") and events[0] in entries
    assert [q.text for q in of(Asked, entries)] == ["First.", "Second.", "Third.", "Try again."]
    told = provider.requests[-1]
    for words in ("First.", "user stopped it", "Second.", "withdrew", "Third.", "limit of 1 steps"):
        assert told.text.count(words) == 1
    roles = [message["role"] for message in told.messages]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]


async def test_attachments_belong_to_their_thread_and_go_with_it(start_fleet):
    file, other, plain = Attachment("a.png", PNG), Attachment("b.txt", b"b"), Agent("plain")
    plain.handler(lambda text: text, name="ask")
    async with start_fleet(ModelAgent("helper", model="test"), plain) as fleet:
        await dialogue.ask(fleet, "helper", Ask("Look.", "t", attachments=[file]), "ada")
        (kept,) = (await transcript(fleet, "t"))[0].attachments
        assert (kept.data, kept.media_type, kept.size) == (b"", "image/png", len(PNG))
        with pytest.raises(ThreadTaken):
            await dialogue.ask(fleet, "helper", Ask("Mine.", "t", attachments=[file, other]), "bo")
        assert await load_attachment(fleet, "t", other.id) is None
        assert await load_attachment(fleet, "t", file.id, "a.png") == file
        with pytest.raises(Exception, match="has no attachment"):
            await listen(fleet, "helper", "Look.", thread="u", attachments=[kept])
        with pytest.raises(InvalidPayload, match="text alone"):
            await listen(fleet, "plain", "Look.", attachments=[file])
        await Runs(fleet).delete("t")
        assert await load_attachment(fleet, "t", file.id) is None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Attachment("a.png"), "is empty"),
        (lambda: Attachment("a.docx", b"PK\x03\x04\0"), "Save it as"),
        (lambda: Attachment("a.txt", "é".encode("utf-16")), "UTF-8"),
        (lambda: Ask(thread="t", attachments=[Attachment("a", b"a")]), "Give `text`"),
        (lambda: Ask("hi", attachments=[Attachment("a", b"a")] * 21), "number of"),
        (lambda: Ask("hi", attachments=[Attachment("a", b"a" * 2**20)] * 11), "smaller files"),
    ],
)
def test_an_attachment_that_no_model_reads_is_refused(make, words):
    with pytest.raises((InvalidPayload, LimitExceeded), match=words):
        make()
