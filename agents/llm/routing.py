"""Asking a model who acts next, in a way that a weak one can answer."""

import contextlib
from collections.abc import Mapping, Sequence

from msgspec import Struct
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelRequest, ModelResponse, UserPromptPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_core import from_json

from covey.agents.chat.attachments import Attachment
from covey.agents.chat.protocol import Report, Turn
from covey.agents.errors import Stopped
from covey.agents.llm.files import with_references
from covey.agents.llm.fitting import SHORTEST_CUT, newest, shortened, tokens_in
from covey.agents.llm.session import Session
from covey.protocol import InvalidPayload, decode, encode

FINISH = "finish"

_RULES = """You lead these workers:
{roster}

Decide who acts next. Set "next" to a worker's name and "message" to its task. When the reports \
answer the request, or no worker can help, set "next" to "finish" and "message" to your answer \
for the user. Never give a worker the same task twice."""


class Route(Struct, frozen=True):
    next: str
    message: str = ""


def _report_text(report: Report) -> str:
    lines = [f"{report.worker} was asked: {report.task}", f"It reported: {report.text}"]
    lines += [f"It showed: {encode(block).decode()}" for block in report.blocks]
    return "\n".join([*lines, f"It did not finish: {report.problem}"] if report.problem else lines)


def recalled(turn: Turn) -> str:
    reply = turn.reply
    work = "".join(f"\n{_report_text(report)}" for report in reply.reports)
    files = "".join(f"\nAttached: {file.name}" for file in turn.attachments)
    return (
        f"Earlier request: {turn.text}{files}\nEarlier answer: {reply.text or reply.reason}{work}"
    )


def briefing(turns: Sequence[Turn], request: str, reports: Sequence[Report], budget: int) -> str:
    """Write the routing prompt. The request stays whole, and reports outrank earlier turns."""
    budget -= tokens_in(request)
    told = list(map(_report_text, reports))
    if sum(map(tokens_in, told)) > budget:
        told = [shortened(text, max(budget // len(told), SHORTEST_CUT)) for text in told]
    budget -= sum(map(tokens_in, told))

    def brief(turn: Turn) -> str:
        return shortened(recalled(turn), max(budget // 2, SHORTEST_CUT))

    earlier = newest(turns, lambda turn: tokens_in(brief(turn)), budget)
    return "\n\n".join([*map(brief, earlier), f"Request: {request}", *told])


def _read(response: ModelResponse, names: Sequence[str]) -> Route | None:
    calls = response.tool_calls
    text = calls[0].args_as_json_str() if calls else response.text or ""
    try:
        route: Route = decode(text[text.find("{") : text.rfind("}") + 1].encode(), Route)
    except InvalidPayload:
        return None
    spelt = {name.lower(): name for name in names} | {name: name for name in names}
    name = spelt.get(route.next) or spelt.get(route.next.strip().lower())
    return Route(name, route.message.strip()) if name else None


def answer_so_far(text: str) -> str:
    """The user's answer in the start of a route. There is none until the route says to finish."""
    with contextlib.suppress(ValueError):
        route = from_json(text[text.index("{") :], allow_partial="trailing-strings")
        # A name that is still being written could go on, as "finisher" does.
        if list(route)[-1:] != ["next"] and str(route.get("next")).strip().lower() == FINISH:
            return message.strip() if isinstance(message := route.get("message"), str) else ""
    return ""


async def choose(
    session: Session,
    instructions: str,
    roster: Mapping[str, str],
    context: str,
    attachments: Sequence[Attachment],
    retries: int,
) -> Route:
    """Ask the model who acts next. This bypasses pydantic-ai's tool loop, which costs 5 ms."""
    names = [*roster, FINISH]
    fields = {"next": {"type": "string", "enum": names}, "message": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    parameters = ModelRequestParameters(
        output_mode="auto",
        output_object=OutputObjectDefinition(schema, "route"),
        output_tools=[ToolDefinition(name="route", parameters_json_schema=schema, kind="output")],
    )
    listed = "\n".join(f"- {name}: {about}" for name, about in roster.items())
    rules = f"{instructions}\n\n{_RULES.format(roster=listed)}".strip()
    correction = f'\n\nYour last answer was not valid. "next" must be one of: {", ".join(names)}.'
    session.writer.show_output(answer_so_far)
    for attempt in range(retries + 1):
        prompt = context + correction if attempt else context
        request = ModelRequest(
            [UserPromptPart(with_references(prompt, attachments))], instructions=rules
        )
        response = await model_request(session, [request], model_request_parameters=parameters)
        if route := _read(response, names):
            return route
        session.writer.show("")
    raise Stopped(f"In {retries + 1} tries, the model chose none of: {', '.join(names)}.")
