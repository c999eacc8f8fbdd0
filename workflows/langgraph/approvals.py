"""Answers to LangChain's `HumanInTheLoopMiddleware`. No I/O.

LangGraph stores an answer before its node reads it. So one that the middleware cannot read would
fail the run, and every resume after it.
"""

from typing import Any

from covey.workflows.errors import InvalidAnswer

_WORDS = {"y": True, "yes": True, "approve": True, "n": False, "no": False, "reject": False}


def fitted(pause: str, question: Any, answer: Any) -> Any:
    """The answer as the middleware takes it, if it asked `question`. A yes or no is for all calls.

    Raises:
        InvalidAnswer: It asked, and could not read the answer.
    """
    match question:
        case {"action_requests": [*calls], "review_configs": [*configs]}:
            allowed = {c.get("action_name"): c.get("allowed_decisions", ()) for c in configs}
            choices = [allowed.get(call.get("name"), ()) for call in calls]
        case _:
            return answer
    verdict = _WORDS.get(answer.strip().lower()) if isinstance(answer, str) else answer
    if isinstance(verdict, bool):
        answer = {"decisions": [{"type": "approve" if verdict else "reject"} for _ in calls]}
    match answer:
        case {"decisions": [*made]} if len(made) == len(calls) and all(map(_fits, made, choices)):
            return answer
    kinds = ", ".join(dict.fromkeys(kind for each in choices for kind in each))
    raise InvalidAnswer(
        'The answer does not fit. Give yes, no or {"decisions": [{"type": ...}]}, with one '
        f"decision for each tool call ({len(calls)} here). The types allowed are: {kinds}.",
        [pause],
    )


def _fits(decision: Any, allowed: list[str]) -> bool:
    match decision:
        case (
            {"type": "approve" | "reject" as kind}
            | {"type": "edit" as kind, "edited_action": {"name": str(), "args": dict()}}
            | {"type": "respond" as kind, "message": _}
        ):
            return kind in allowed
    return False
