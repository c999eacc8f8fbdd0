"""The process of one voter: a model, a user's own agent, or a script."""

import os
import random
import sys
from typing import Any

from msgspec import Struct

from covey.bench.lab.debate.questions import Exercise
from covey.bench.lab.trial import ROLE
from covey.consensus import Review, Vote
from covey.consensus.voters import VOTE
from covey.protocol import ConfigError
from covey.runtime import Agent
from covey.runtime.launcher.config import check_run
from covey.runtime.launcher.loading import Source, load

RUN = "covey.bench.lab.debate.agent:build"
SCRIPT = "script"
_LISTENS = 0.7


class ScriptCue(Struct):
    """Only a scripted voter is sent this, since it holds the true answer."""

    problem: Exercise
    review: Review | None
    seed: int


def build(options: dict[str, Any]) -> Agent:
    if "model" in options:
        from covey.agents import model_role

        return model_role(options)
    if "run" in options:
        check_run(options["run"])
        paths = [os.fsencode(path) for path in sys.path]
        own = load(Source(options["run"], options.get("options", {}), paths))
        if VOTE not in own.handlers:
            raise ConfigError(f"{options['run']} does not vote. Give it a @voter(agent) function.")
        return own
    agent = Agent(ROLE)

    @agent.handler(name=SCRIPT)
    async def script(cue: ScriptCue) -> Vote:
        return scripted(options["scripted"], cue)

    return agent


def scripted(skill: float, cue: ScriptCue) -> Vote:
    """Be right with the chance `skill`. Later, mostly follow the commonest answer in sight."""
    draw, problem = random.Random(cue.seed), cue.problem
    if not cue.review:
        wrong = [o for o in problem.question.options if o != problem.answer] or [problem.wrong]
        choice = problem.answer if draw.random() < skill else draw.choice(wrong)
    else:
        seen = [ballot.choice for ballot in (cue.review.own, *cue.review.neighbours)]
        choice = max(seen, key=seen.count) if draw.random() < _LISTENS else seen[0]
    return Vote(choice, reason=f"My script says {choice}.")
