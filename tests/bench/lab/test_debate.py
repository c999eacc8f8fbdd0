"""Debates: reading questions and answers, the rounds, the statistics and the command."""

import csv
import json
import random

import pytest
from click.testing import CliRunner

from covey.agents import ModelAgent
from covey.bench.lab.debate import questions, runner
from covey.bench.lab.debate.agent import ScriptCue, scripted
from covey.bench.lab.debate.asking import Asker, FleetAsker, Request, Said
from covey.bench.lab.debate.holding import hold
from covey.bench.lab.debate.prompts import read_answer
from covey.bench.lab.debate.questions import Exercise
from covey.bench.lab.debate.study import Condition, Study, design
from covey.bench.lab.inference import paired_difference, proportion
from covey.bench.lab.journal import RunJournal
from covey.bench.lab.layouts import lay_out, routes_of
from covey.bench.lab.trial import numbered
from covey.cli.main import main
from covey.consensus import Question
from covey.protocol import CoveyError
from covey.protocol.usage import Usage
from tests.agents.provider import Provider

CITY = Exercise("1", Question("Capital?", ("Paris", "Rome", "Oslo")), "Paris", "Rome")
SUM = Exercise("2", Question("Total?"), "1200", "1201")


@pytest.mark.parametrize(
    ("text", "problem", "answer"),
    [
        ("Not Rome.\n**Answer:** paris.", CITY, "Paris"),
        ("The answer is (B)", CITY, "Rome"),
        ("I would say Oslo, on balance", CITY, "Oslo"),
        ("Paris or Rome", CITY, None),
        ("", CITY, None),
        ("Answer: 5\nNo, wait. Answer: $1,200.00 in all", SUM, "1200"),
        ("700 + 500 = 1200", SUM, "1200"),
        ("Answer: -3", SUM, "-3"),
        ("3 or 4", SUM, None),
    ],
)
def test_a_models_answer_is_read(text, problem, answer):
    assert read_answer(text, problem) == answer


def test_questions_are_read_as_people_save_them(tmp_path):
    file = tmp_path / "q.csv"
    file.write_text(
        "Question;Answer;Options\nCapital?;b;Rome | Paris\nHalf?;0,5;\nList?;1,2,3;\nSo?;Yes;\n"
    )
    assert [(p.answer, p.wrong) for p in questions.load(file)] == [
        ("Paris", "Rome"),
        ("0.5", "1.5"),
        ("1,2,3", "yes"),
        ("yes", "no"),
    ]
    file.write_text("question,answer,options\nCapital?,Oslo,Rome|Paris\n")
    with pytest.raises(CoveyError, match="line 2: 'Oslo' is not an option"):
        questions.load(file)


def test_questions_are_read_from_json_lines(tmp_path):
    rows = [
        {"question": "Capital?", "answer": "Paris", "options": ["Rome", "Paris"]},
        {"question": "Total?", "answer": 1200},
    ]
    (file := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = [(p.question.options, p.answer) for p in questions.load(file)]
    assert found == [(("Rome", "Paris"), "Paris"), ((), "1200")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"faulty": "5"}, "no honest one"),
        ({"voter": "scripted:60"}, "chance from 0 to 1"),
        ({"rounds": "forever"}, "or settled"),
        ({"topology": "small-world:3"}, "even"),
        ({"prompts": {"first": "$question $wrong"}}, "knows only"),
    ],
)
def test_bad_settings_are_refused(flags, message):
    with pytest.raises(CoveyError, match=message):
        design(None, flags)


class Perfect(Asker):
    async def _reply(self, voter, request, prompt, seed):
        vote = scripted(1, ScriptCue(request.problem, request.review, seed))
        return Said(vote.choice, usage=Usage(1, 30 if request.review else 10))


async def debate(topology, rounds, faulty=0, behaviour="", place=""):
    study, members = Study(), numbered(4)
    routes = routes_of(lay_out(topology, members), members)
    condition = Condition(4, topology, rounds, faulty, behaviour, place)
    return await hold(study, condition, routes, members, CITY, Perfect(study, RunJournal()))


async def test_rounds_follow_the_topology_and_baselines_get_their_budgets():
    held = await debate("chain", 3)
    assert held.transcript[1][1].heard == ["agent-0", "agent-2"]
    assert {m: (v.usage.tokens, v.rounds, v.messages) for m, v in held.verdicts.items()} == {
        "debate": (280, 3, 12),
        "single": (10, 1, 0),
        "majority": (40, 1, 0),
        "sampled": (280, 1, 0),
    }
    assert (await debate("chain", "settled")).verdicts["debate"].rounds == 1


async def test_faulty_voters_sit_where_they_are_put():
    hub = await debate("star", 2, 1, "misleading", "hub")
    assert (hub.faulty, hub.transcript[0][0].said.choice) == (["agent-0"], "Rome")
    assert hub.verdicts["single"].correct
    leaf = await debate("star", 2, 1, "silent", "leaf")
    assert (leaf.faulty, leaf.transcript[1][0].heard) == (["agent-3"], ["agent-1", "agent-2"])


async def test_a_model_is_sent_the_studys_prompts_and_its_reply_is_priced(start_fleet):
    prompts = {"first": "Ponder: $question", "mislead": "Defend $wrong: $question"}
    async with Provider() as provider:
        provider.script = ["Answer: 1,200", "Trust me."]
        voter = {**provider.options, "price": {"input": 1000, "output": 2000}}
        study = design(None, {"voter": [voter], "prompts": prompts})
        async with start_fleet(ModelAgent("agent", **voter)) as fleet:
            asker = FleetAsker(study, RunJournal(), fleet)
            honest = await asker.ask(Request("agent-0", SUM))
            misled = await asker.ask(Request("agent-0", SUM, misleading=True))
    assert [r.question for r in provider.requests] == ["Ponder: Total?", "Defend 1201: Total?"]
    assert (honest.choice, misled.choice, honest.usage) == ("1200", "1201", Usage(1, 10, 5, 0.02))


async def test_the_seed_decides_every_reply():
    class Guessing(Asker):
        async def _reply(self, voter, request, prompt, seed):
            return Said(scripted(0.5, ScriptCue(request.problem, request.review, seed)).choice)

    async def held(seed):
        study, members = Study(seed=seed), numbered(8)
        routes = routes_of(lay_out("ring", members), members)
        condition = Condition(8, "ring", 3, 2, "random", "random")
        return await hold(study, condition, routes, members, CITY, Guessing(study, RunJournal()))

    first, again, other = [await held(seed) for seed in (1, 1, 2)]
    assert first == again and first.samples != other.samples and len(first.faulty) == 2


def test_intervals_cover_the_truth():
    draw, paired, alone = random.Random(1).random, 0, 0
    for _ in range(400):
        a = [draw() < 0.8 for _ in range(30)]
        b = [right and draw() < 0.9 for right in a]
        paired += paired_difference(a, b).excludes(0.08)
        alone += proportion(a).excludes(0.8)
    assert max(paired, alone) <= 0.07 * 400
    assert paired_difference([True] * 30, [False] * 30).low > 0.7


async def test_the_estimate_counts_a_shared_first_round_once():
    price = {"input": 1e6, "output": 0}
    study = design(None, {"rounds": "1", "size": "3", "voter": [{"model": "m", "price": price}]})
    expected = await runner.estimate(runner.prepare(study, questions.built_in(0)))
    assert expected.requests == 60 * (3 + 2) and expected.cost == expected.input_tokens


def test_a_study_resumes_after_an_outage_and_asks_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("question,answer\nOne?,1\nTwo?,2\nThree?,3\n")
    (tmp_path / "study.toml").write_text(
        'size = 2\ntopology = "mesh,chain"\nrounds = 1\n[[voter]]\n'
        f'run = "tests.bench.lab.plugged:parrot"\noptions = {{ folder = "{tmp_path}" }}\n'
        "[[voter]]\nscripted = 1\n"
    )
    command = ["bench", "debate", "q.csv", "--settings", "study.toml", "--concurrency", "1"]
    (tmp_path / "outage").touch()
    failed = CliRunner().invoke(main, command)
    assert failed.exit_code == 1 and "The provider is down" in failed.stderr
    before = (tmp_path / "asked").read_text().split()

    (tmp_path / "outage").unlink()
    done = CliRunner().invoke(main, command)
    assert done.exit_code == 0 and "SCRIPTED" in done.stdout, done.output
    after = (tmp_path / "asked").read_text().split()
    assert set(before) == {"One?", "Two?"} and set(after[len(before) :]) == {"Three?"}

    (run,) = (tmp_path / "lab-runs").iterdir()
    with (run / "questions.csv").open(encoding="utf-8-sig") as sheet:
        rows = [(row["id"], row["single_correct"]) for row in csv.DictReader(sheet)]
    assert rows == [("1", "True"), ("2", "False"), ("3", "False")] * 2
    first = json.loads((run / "transcripts.jsonl").read_text().splitlines()[1])["transcript"][0]
    assert [speech["said"]["choice"] for speech in first] == ["1", "2"]
    page = (run / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "<svg" in page
