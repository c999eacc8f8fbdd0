"""`covey memory` and `covey bench memory`."""

import asyncio
import json
import sys

import pytest
from click.testing import CliRunner

from covey.agents.memory import Fact, Memory, Options, role
from covey.agents.memory.files import read_changes
from covey.cli.main import main
from covey.protocol.tables.files import TableError, judged, read_rows

FACTS = """Our people

Subject;Relation;Object;Weight;Passage;Entity;Aliases;Importance;Single
Ada;Lives in;Paris;;;;;;
Countess;lives in;Rome;0,5;"She moved; at last.";;;;
;;;;;Ada;"Countess; AL";0,9;
;lives in;;;;;;;yes
"""


def covey(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


@pytest.fixture
async def memory(start_fleet):
    async with start_fleet(role(Options())) as fleet:
        where = ("--url", fleet.url, "--fleet", fleet.name)
        yield lambda *arguments: asyncio.to_thread(covey, "memory", *arguments, *where)


async def test_a_spreadsheet_is_imported_searched_and_exported(memory, tmp_path):
    (tmp_path / "facts.csv").write_text(FACTS)
    imported = await memory("import", tmp_path / "facts.csv")
    assert imported.output == "Read 4 rows: 2 facts added, 1 superseded.\n"
    found = await memory("search", "Where does the countess live?", "--explain")
    assert found.output.splitlines()[1].split()[:2] == ["0.500", "Rome"]
    past = await memory("search", "--from", "Ada", "--at", "2001-01-01", "--json")
    assert json.loads(past.output)["paths"] == []

    rows = (await memory("export", "--json")).output
    assert json.loads(rows.splitlines()[-1])["passage"] == "She moved; at last."
    for file in (tmp_path / "out.csv", tmp_path / "out.jsonl"):
        await memory("export", file)
        assert json.loads((await memory("import", file, "--json")).output) == {
            "rows": 3,
            "added": 0,
            "superseded": 0,
        }
        assert (await memory("export", "--json")).output == rows


async def test_one_bad_row_stops_the_whole_import(memory, tmp_path):
    (tmp_path / "bad.csv").write_text("subject,relation,object\na,r,b\na,,c\n")
    assert "line 3: The relation must be" in (await memory("import", tmp_path / "bad.csv")).output
    assert (await memory("export")).output.split() == ["subject,relation,object"]


def test_a_misspelt_column_is_named_and_a_foreign_one_is_left_out(tmp_path):
    (file := tmp_path / "facts.csv").write_text("id,subject,relation,object,weigth\n1,a,r,b,0.5\n")
    with pytest.raises(TableError, match=r"'weigth' is no column\. Rename it to 'weight'"):
        read_changes(file)
    file.write_text("id,subject,relation,object,subject id\n1,a,r,b,7\n")
    assert read_changes(file)[0].facts == [Fact("a", "r", "b")]


def test_weights_are_judged_by_their_whole_column(tmp_path):
    (file := tmp_path / "facts.csv").write_text(
        text := "subject;relation;object;weight\na;r;b;1,250\n"
    )
    with pytest.raises(TableError, match=r"line 2: weight is '1,250'.*two ways"):
        read_changes(file)
    file.write_text(text + "a;r;c;0,5\n")
    assert [row.number("weight") for row in judged(read_rows(file), ["weight"])] == [1.25, 0.5]


async def test_an_export_stays_text_and_keeps_namesakes_apart(memory, tmp_path):
    rows = [{"subject": "Apple", "relation": "+is", "object": "=1+1", "passage": "@SUM(A1)"}]
    for row in (*rows, {"entity": "Apple Inc.", "aliases": ["Apple"]}):
        (tmp_path / "in.jsonl").write_text(json.dumps(row))
        await memory("import", tmp_path / "in.jsonl")
    await memory("export", out := tmp_path / "out.csv")
    assert "Apple,'+is,'=1+1,1.0,'@SUM(A1)" in out.read_text()
    copy = Memory()
    copy.write(*read_changes(out))
    assert [str(path) for path in copy.search("=1+1").paths] == ["Apple +is =1+1"]


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ladybug has no wheel for this Python.")
def test_the_benchmarks_peers_agree_with_covey():
    result = covey("bench", "memory", "generated", "--edges", 1000, "--queries", 5, "--json")
    rows = json.loads(result.output)["generated"]
    assert [(row["engine"], row["queries"]) for row in rows[:3]] == [
        ("covey", 5),
        ("networkx", 5),
        ("ladybug", 5),
    ]


async def test_questions_are_confirmed_from_a_file(memory, tmp_path):
    (tmp_path / "facts.csv").write_text(
        "subject,relation,object\na1,in,b\nAda,p17,Rome\nBob,p17,Oslo"
    )
    await memory("import", tmp_path / "facts.csv")
    assert "relations of Bob are: >p17" in (await memory("search", "Bob's haunt?")).output
    (file := tmp_path / "right.csv").write_text("Question,Answers\nAda's haunt?,Rome\nAda's cat?,b")
    result = await memory("confirm", file)
    assert result.exit_code == 1
    assert "Learned from 1 of 2" in result.output
    assert "No chain" in result.output
    assert "Oslo" in (await memory("search", "Bob's haunt?")).output


def test_a_long_file_read_twice_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.agents.memory.files.BATCH", 3)
    rows = [f"{name},in,{city}," for city in ("Paris", "Rome") for name in "abcd"]
    (file := tmp_path / "f.csv").write_text(
        "\n".join(["subject,relation,object,single", ",in,,yes", *rows])
    )
    memory = Memory()
    ended = [sum(memory.write(c).ended for c in read_changes(file)) for _ in range(2)]
    assert ended == [4, 0]


@pytest.mark.long
def test_questions_are_scored_and_timed_and_a_replica_restarts(tmp_path):
    (tmp_path / "facts.csv").write_text("subject,relation,object\nAda,p17,Rome\nBob,p17,Oslo")
    for file, name, city in (("confirmed", "Ada", "rome"), ("test", "Bob", "oslo")):
        row = {"set": "one", "question": f"What is {name}'s haunt?", "answers": [city]}
        (tmp_path / f"{file}.jsonl").write_text(json.dumps(row))
    options = ("--questions", tmp_path, "--edges", 20_000, "--queries", 5, "--json")
    result = json.loads(covey("bench", "memory", "accuracy", "reading", "replica", *options).output)
    assert [row["one"] for row in result["accuracy"]] == [0, 0, 1]
    assert [row["questions"] for row in result["reading"]] == [5, 5]
    assert result["replica"][0]["name"] == "importing 20,000 edges"
