"""Voters that do as a question's script says. The script is JSON, by replica number."""

import asyncio
import json
import os
import signal

from covey.consensus import CitedEvidence, Question, Review, Vote, revise_by_reasons, voter
from covey.runtime import Agent, Context

LOG = "The night ferry leaves on Tuesday. The market opens on Friday."
QUESTION = "When does the night ferry leave?"
DAYS = ["Monday", "Tuesday", "Friday"]
PROOF = {"choice": "Tuesday", "reason": 'The log says "the night ferry leaves on Tuesday".'}
FORGERY = {"choice": "Friday", "reason": 'The log says "the night ferry leaves on Friday".'}


def script(*lines):
    # Encoded, or a forged quotation in it would be found in the context.
    return json.dumps(lines).encode().hex()


def line_for(question, ctx):
    return json.loads(bytes.fromhex(question.context))[int(ctx.member.id.rpartition("-")[2])]


async def follow_script(question: Question, ctx: Context):
    line = line_for(question, ctx)
    if line == "raise":
        raise RuntimeError("the model is down")
    if line == "hang":
        await asyncio.Event().wait()
    if line == "nan":
        return Vote("Monday", float("nan"))
    return line


async def revise_or_die(review: Review, ctx: Context):
    line = line_for(review.question, ctx)
    if isinstance(line, dict) and line.get("dies") == review.round:
        os.kill(os.getpid(), signal.SIGKILL)
    return await revise_by_reasons(review, CitedEvidence(LOG))


def make_judge(role="judge", **rule):
    judge = Agent(role)
    voter(judge, **(rule or {"scorer": CitedEvidence(LOG)}))(follow_script)
    return judge


mortal = make_judge(revise=revise_or_die)
