"""Attachments and transcripts over HTTP."""

import base64

from tests.agents.talking import PNG
from tests.gateway.visitors import bearer, heard, refusal


async def test_a_threads_owner_gets_its_transcript_and_attachments(http):
    file = {"name": "a.png", "data": base64.b64encode(PNG).decode()}
    question = {"text": "refund", "thread": "t", "attachments": [file]}
    assert (await http.post("/v1/ask/assistant", json=question)).json()["status"] == "paused"
    events = await heard(http, "POST", "/v1/chat/assistant", json={"text": "no", "thread": "t"})
    assert "withdrawn" in [event.event for event in events]
    entries = (await http.get("/v1/threads/t/transcript")).json()
    kinds = ["question", "pause", "withdrawn", "question", "token", "reply"]
    assert [entry["type"] for entry in entries] == kinds
    url = f"/v1/threads/t/attachments/{entries[0]['attachments'][0]['id']}"
    got = await http.get(url)
    assert (got.content, got.headers["content-type"]) == (PNG, "image/png")
    for private in (url, "/v1/threads/t/transcript"):
        assert refusal(await http.get(private, headers=bearer("bob"))) == (404, "UnknownThread")
    assert (await http.get("/v1/threads/t/attachments/*")).status_code == 404
    file["data"] = base64.b64encode(b"\0\1").decode()
    assert refusal(await http.post("/v1/ask/assistant", json=question))[1] == "InvalidPayload"


async def test_conversations_are_not_listed_without_their_role(http):
    for query in ("", "?limit=5"):
        response = await http.get(f"/v1/conversations{query}")
        assert refusal(response) == (422, "InvalidPayload") and "`role`" in response.text
    assert (await http.get("/v1/conversations?role=assistant")).json() == []


async def test_conversations_are_paged_searched_and_private(http):
    async def titles(headers=None, **query):
        query["role"] = "assistant"
        response = await http.get("/v1/conversations", params=query, headers=headers)
        return [each["title"] for each in response.json()], response.headers.get("next-cursor")

    for thread in ("a1", "a2", "b1"):
        await http.post("/v1/ask/assistant", json={"text": f"On {thread}", "thread": thread})
    first, cursor = await titles(limit=2)
    rest, _ = await titles(limit=2, cursor=cursor)
    assert (len(first), sorted(first + rest)) == (2, ["On a1", "On a2", "On b1"])
    assert (await titles(prefix="b"))[0] == ["On b1"]
    assert (await titles(bearer("bob")))[0] == []
