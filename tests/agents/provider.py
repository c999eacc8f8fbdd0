"""A scripted provider on loopback, in OpenAI's dialect and in Anthropic's."""

import asyncio
import contextlib
import inspect
import json
import re
import time
from dataclasses import dataclass, field

from tests.agents import anthropic_dialect


@dataclass
class Refusal:
    text: str


@dataclass
class Error:
    status: int
    headers: dict = field(default_factory=dict)
    message: str = "No."
    code: str | None = None


@dataclass
class Broken:
    """The stream is cut after this text."""

    text: str


@dataclass
class Ended:
    """A well-formed response with this finish reason, or with none, that reports no usage."""

    text: str
    reason: str | None


@dataclass
class Saying:
    """Text that is written before these tool calls."""

    text: str
    calls: list


def call(name, **arguments):
    """A script answers with text, a dict (sent as JSON text), or a list of these calls."""
    return [(name, arguments)]


@dataclass
class Request:
    body: dict
    headers: dict
    time: float

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def text(self):
        return json.dumps(self.messages)

    @property
    def question(self):
        return [m["content"] for m in self.messages if m["role"] == "user"][-1]

    @property
    def results(self):
        """Those of the tool calls since the last question."""
        last = max(n for n, message in enumerate(self.messages) if message["role"] == "user")
        return [m["content"] for m in self.messages[last:] if m["role"] == "tool"]

    @property
    def schema(self):
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")


class Provider:
    """`script` is a function of the request, or a list of answers. Each costs 10 + 5 tokens."""

    def __init__(self):
        self.script, self.requests = [], []
        self.active = self.most_active = self.connections = 0
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"
        self.options = {"model": "scripted", "base_url": self.url}
        self.anthropic = {"model": "anthropic:claude-sonnet-5-5", "base_url": self.url[:-3]}
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self.connections += 1
        lost = (OSError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.suppress(*lost), contextlib.closing(writer):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                headers = {k.lower(): v for k, v in re.findall(r"\r\n([\w-]+): ([^\r]*)", head)}
                body = json.loads(await reader.readexactly(int(headers["content-length"])))
                answer = await self._answer(request := Request(body, headers, time.monotonic()))
                writer.write(_response(request, answer, len(self.requests)))
                await writer.drain()
                if isinstance(answer, Broken):
                    await asyncio.sleep(0.05)
                    return

    async def _answer(self, request):
        self.requests.append(request)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            answer = self.script(request) if callable(self.script) else self.script.pop(0)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            return Error(400, message=f"The script failed: {error!r}")
        finally:
            self.active -= 1


def _response(request, answer, number):
    if isinstance(answer, Error):
        body = {"error": {"message": answer.message, "code": answer.code, "type": answer.code}}
        return _http(answer.status, json.dumps(body), answer.headers)
    if "anthropic-version" in request.headers:
        return _anthropic_response(request.body, answer, number)
    head = {"id": f"answer-{number}", "created": 1, "model": request.body["model"]}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    usage = None if isinstance(answer, Ended) else usage
    message, ending = _message(answer, number)
    if not request.body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": ending}
        body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        return _http(200, json.dumps(body))
    words = re.findall(r"\S+\s*", message.get("content", ""))
    deltas = [{"content": word} for word in words] or [message]
    deltas += [{"tool_calls": message["tool_calls"]}] if isinstance(answer, Saying) else []
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    if not isinstance(answer, Broken):
        chunks += [
            {"choices": [{"index": 0, "delta": {}, "finish_reason": ending}], "usage": usage}
        ]
    head["object"] = "chat.completion.chunk"
    body = "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    response = _http(200, f"{body}data: [DONE]\n\n", {"Content-Type": "text/event-stream"})
    return response.removesuffix(b"data: [DONE]\n\n") if isinstance(answer, Broken) else response


def _anthropic_response(body, answer, number):
    text = _message(answer, number)[0].get("content", "")
    calls = answer if isinstance(answer, list) else getattr(answer, "calls", [])
    whole = anthropic_dialect.message(body, text, calls, number)
    if not body.get("stream"):
        return _http(200, json.dumps(whole))
    events = anthropic_dialect.stream(whole, cut=isinstance(answer, Broken))
    return _http(200, events, {"Content-Type": "text/event-stream", "Connection": "close"})


def _message(answer, number):
    if isinstance(answer, Saying):
        return {"content": answer.text, **_message(answer.calls, number)[0]}, "tool_calls"
    if isinstance(answer, Refusal):
        return {"refusal": answer.text}, "stop"
    if isinstance(answer, Ended):
        return {"content": answer.text}, answer.reason
    if isinstance(answer, list):
        calls = [
            {
                "index": index,
                "id": f"call-{number}-{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(answer)
        ]
        return {"tool_calls": calls}, "tool_calls"
    text = answer.text if isinstance(answer, Broken) else answer
    return {"content": text if isinstance(text, str) else json.dumps(text)}, "stop"


def _http(status, body, headers=()):
    fields = {"Content-Type": "application/json", "Content-Length": len(body), **dict(headers)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n{body}".encode()
