import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from covey.bench.consensus.crowds import Crowd, Group
from covey.bench.consensus.files import load
from covey.bench.demo import vote
from covey.bench.demo.agents import reader
from covey.cli import bench_consensus
from covey.cli.main import main
from covey.consensus import decide
from tests.consensus.voters import DAYS, PROOF, QUESTION, make_judge, script


def covey(*arguments, fails=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_decisions_are_listed_explained_and_confirmed(start_fleet):
    sly = {"choice": "Monday", "reason": "\x1b[2Jso\nDecided: Monday"}
    with start_fleet(make_judge(), replicas=3) as fleet:
        where = "--url", fleet.url, "--fleet", fleet.name
        context = script(sly, "Friday", PROOF)
        id = fleet.run(decide(fleet.fleet, "judge", QUESTION, DAYS, context=context)).id

        assert id in covey("decisions", "list", *where)
        shown = covey("decisions", "show", id, *where)
        assert "judge-1 changes from Friday to Tuesday, on judge-2's reason: The log says" in shown
        assert "\x1b" not in shown and "\nDecided: Monday" not in shown
        assert "Right at first: judge-2." in covey("decisions", "confirm", id, "tuesday", *where)
        assert covey("decisions", "list", "--json", *where)[0]["truth"] == "Tuesday"
        assert covey("decisions", "credibility", "--json", *where)[0]["voter"] == "judge-2"
        assert covey("decisions", "topics", *where) == "general\n"
        covey("decisions", "forget", "general", *where)
        assert covey("decisions", "topics", "--json", *where) == []
        assert "No decision has the id" in covey("decisions", "show", "nope", *where, fails=True)


@pytest.fixture
def recorded(tmp_path):
    """One set, in which `ann` is always right, and the others together on every other item."""
    folder = tmp_path / "quiz"
    folder.mkdir()
    votes, truths = ["Item;Voter;Answer"], ["item,answer"]
    for n in range(40):
        right, wrong = ("yes", "no") if n % 4 < 2 else ("no", "yes")
        others = right if n % 2 else wrong
        votes += [f"{n};ann;{right}", f"{n};bob;{others}", f"{n};cy;{others}", f"{n};dee;"]
        truths.append(f"{n},{right}")
    (folder / "votes.csv").write_text("\n".join(votes))
    (folder / "truth.csv").write_text("\n".join(truths))
    return folder


def test_the_replay_scores_each_item_before_learning_from_it(recorded):
    def replayed(*options):
        return covey("bench", "consensus", recorded.parent, "--json", *options)["sets"][0]

    even = {"majority": 50, "covey": 50, "votes_used": 100, "gain": 0}
    assert replayed("--truth-share", 0) == {"set": "quiz", **even}
    assert 85 < replayed("--truth-share", 1)["covey"] < 100
    assert replayed("--truth-share", 1, "--thrifty")["votes_used"] < 90
    assert "mean" in covey("bench", "consensus", recorded)


def test_spellings_of_one_voter_or_number_are_one_and_are_named(tmp_path, caplog):
    votes = "1,ANN,1\n1.0,bob,1.0\n2.1,ann,0.50\n2.1,bob,0.5\n2.10,Ann,10\n2.10,bob,100"
    (tmp_path / "votes.csv").write_text(f"item,voter,answer\n{votes}")
    (tmp_path / "truth.csv").write_text("item,answer\n1,1.00\n2.1,0.5\n2.10,10.0")
    assert [(item.choices, item.truth) for item in load(tmp_path)] == [
        ({"ann": "1", "bob": "1"}, "1"),
        ({"ann": "0.5", "bob": "0.5"}, "0.5"),
        ({"ann": "10", "bob": "100"}, "10"),
    ]
    assert "'ANN' and 'Ann' are read as one voter" in caplog.text
    assert "are read as one answer" in caplog.text


def test_crowds_panels_and_copies_are_replayed(recorded, monkeypatch):
    monkeypatch.setattr(bench_consensus, "CROWDS", {"tiny": Crowd([Group(3, 0.7)])})
    scores = covey("bench", "consensus", "--crowds", "--panels", 1, "--copies", "--json")["sets"]
    assert [score["set"] for score in scores] == ["simulated: tiny: v0 + v1 + v2", "mean"]
    assert "or --crowds" in covey("bench", "consensus", fails=True)
    assert "share 100 items" in covey("bench", "consensus", recorded, "--panels", 1, fails=True)


def test_a_truth_that_matches_no_vote_is_named(recorded, caplog):
    (recorded / "truth.csv").write_text("item,answer\n\uff11,yes\n#REF!,no\n", encoding="utf-8")
    assert [item.truth for item in load(recorded) if item.truth] == ["yes"]
    assert "no votes for 1 of its items, such as '#REF!'" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("votes.csv", "item,voter,answer\n0,ann,yes\n0,ann,no", "line 3: 0, ann has another"),
        ("votes.csv", "item,voter,answer\n0,ann,yes\n0,ANN,no", "differ by more than case"),
        ("votes.csv", "item,voter,answer\n0,,yes", "line 2: the answer has no voter"),
        ("truth.csv", "item,answer\nq0,yes", "no row matches"),
    ],
)
def test_a_faulty_set_is_refused_with_the_cause(recorded, name, text, message):
    (recorded / name).write_text(text)
    assert message in covey("bench", "consensus", recorded.parent, fails=True)


@pytest.mark.long
def test_evidence_lifts_a_live_vote_and_bare_opinions_do_not():
    results = covey("bench", "rounds", "--questions", 60, "--json")["results"]
    assert len(results) == 6
    for result in results:
        gain = result["covey"] - result["majority"]
        assert gain > 15 if result["reasons"] == "cited" else abs(gain) < 10


async def test_the_demos_readers_find_the_document_despite_the_bluffers(start_fleet, tmp_path):
    terms = {str(tmp_path / f"{word}.txt"): [word] for word in ("ash", "elm", "fir", "oak")}
    for path, (word,) in terms.items():
        Path(path).write_text(f"A tall {word} grows here.")
    async with start_fleet(reader, replicas=8) as fleet:
        decision = await decide(fleet, "reader", *vote.pose(terms))
    assert (Path(decision.answer).name, decision.certainty) == ("oak.txt", 0.25)
