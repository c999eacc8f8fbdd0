"""Task files, from the text that people save to the values that a handler gets."""

import subprocess
import sys
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.cli.task_files import TaskFile
from covey.protocol import InvalidPayload, decode, encode
from covey.protocol.cells import typed_cells
from covey.protocol.tables.notation import Columns, TwoWays, read_datetime, read_number

MARCH_14, FEBRUARY_1 = date(2026, 3, 14), date(2026, 2, 1)
CONTAINERS = {
    "dataclass": lambda kind: make_dataclass("Row", [("name", str), ("x", kind)]),
    "struct": lambda kind: msgspec.defstruct("Row", [("name", str), ("x", kind | None, None)]),
    "model": lambda kind: pydantic.create_model("Row", name=(str, ...), x=(kind, ...)),
}


@pytest.fixture
def read(tmp_path):
    def read(text, kind, **stated):
        (path := tmp_path / "in.csv").write_text(text, encoding="utf-8")
        rows = TaskFile(path, **stated).rows()
        return [decode(typed_cells(encode(row), kind), kind) for _, row in rows]

    return read


def table(cells, delimiter=";"):
    return f"name{delimiter}x\n" + "".join(f'"{cell}"{delimiter}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        (date, ["01/02/2026", "14/03/2026"], [FEBRUARY_1, MARCH_14]),
        (date, ["2/1/2026", "3/14/2026 00:00"], [FEBRUARY_1, MARCH_14]),
        (date, ["01.02.2026", "14.03.2026", "2026/02/01"], [FEBRUARY_1, MARCH_14, FEBRUARY_1]),
        (date, ["14 Mar 2026", "Saturday, March 14th, 2026", "14-Mar-2026"], [MARCH_14] * 3),
        (date, ["05/05/2026", "2026-03-14"], [date(2026, 5, 5), MARCH_14]),
        (datetime, ["3/14/2026 9:30 PM"], [datetime(2026, 3, 14, 21, 30)]),
        (datetime, ["2026-03-14 09:30Z"], [datetime(2026, 3, 14, 9, 30, tzinfo=UTC)]),
        (time, ["9:30 pm", "09:30:15"], [time(21, 30), time(9, 30, 15)]),
        (float, ["1,250", "1,250.5", "1.250", "12,50,000"], [1250, 1250.5, 1.25, 1250000]),
        (float, ["1.250", "1.250,5", "1,250", "\u22120,5"], [1250, 1250.5, 1.25, -0.5]),
        (float, ["1 250,50", "1\u00a0250", "1'250.5", "+2", ".5"], [1250.5, 1250, 1250.5, 2, 0.5]),
        (float, ["(1,250.5)", "3.5-", "\uff11\uff0e\uff15"], [-1250.5, -3.5, 1.5]),
        (int, ["1.000", "2.500.000", "007", "3,0"], [1000, 2500000, 7, 3]),
        (Decimal, ["1,50", "1.250,00"], [Decimal("1.50"), Decimal("1250.00")]),
        (bool, ["Yes", "no", "TRUE"], [True, False, True]),
    ],
)
def test_a_column_with_one_meaning_is_read_and_text_is_kept(read, container, kind, cells, expected):
    rows = read(table(cells), CONTAINERS[container](kind))
    assert [(row.name, row.x) for row in rows] == list(zip(cells, expected, strict=True))
    assert kind is not Decimal or [str(row.x) for row in rows] == list(map(str, expected))


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        (date, ["01/02/2026", "03/04/2026"], "two ways.*--dates"),
        (date, ["14/03/2026", "03/14/2026"], "two ways"),
        (date, ["14/03/26"], "full year"),
        (date, ["Mar 2026"], "Expected a date"),
        (date, ["2026/14/03"], "Expected a date"),
        (date, ["30/02/2026"], "Expected a date"),
        (date, ["46095"], "Expected a date"),
        (date, ["14/03/2026 09:30"], "no time of day"),
        (datetime, ["14 Mar 2026 10:00 EST"], "Expected a date"),
        (float, ["1,250", "7"], "1.25 or 1250.*--decimal"),
        (Decimal, ["1.250"], "two ways"),
        (float, ["1.250", "1,5", "1.5"], "two ways"),
        (float, ["1,2,3"], "Expected a number"),
        (int, ["1.23457E+11"], "rounded"),
        (int, ["10\u00b2"], "Expected a number"),
        (int, ["1,5"], "whole number"),
    ],
)
def test_a_column_with_two_meanings_or_none_is_refused(read, kind, cells, message):
    with pytest.raises(InvalidPayload, match=f"x is '{cells[0][:3]}.*{message}"):
        read(table(cells), CONTAINERS["dataclass"](kind))


def test_what_is_stated_settles_a_column_and_is_held_to(read):
    assert read("x\n01/02/2026", date, dates="day-first") == [FEBRUARY_1]
    assert read("x\n1.250", dict[str, int], decimal="comma") == [{"x": 1250}]
    with pytest.raises(InvalidPayload, match="month-first"):
        read("x\n14/03/2026", date, dates="month-first")
    with pytest.raises(InvalidPayload, match="1250,5"):
        read("x\n1.5", float, decimal="comma")


def test_a_point_is_decimal_in_a_file_with_no_sign_of_a_decimal_comma(read):
    assert read("a,b\n1.250,2", dict[str, float]) == [{"a": 1.25, "b": 2}]
    with pytest.raises(InvalidPayload, match="two ways"):
        read('a,b\n1.250,"2,5"', dict[str, float])


def test_a_handler_of_plain_rows_gets_no_hints(read):
    assert read("x\n01/02/2026\n14/03/2026", dict) == [{"x": "01/02/2026"}, {"x": "14/03/2026"}]


def test_the_handlers_fields_find_a_header_under_metadata_of_its_own_width(read):
    text = "Report,Sales\nOwner,Ann\nname,x\na,b"
    assert read(text, dict, fields=["name", "x"]) == [{"name": "a", "x": "b"}]


def read_column(cells, parse):
    columns = Columns()
    for cell in cells:
        columns.observe({"x": cell}, ";")
    return [parse(cell, columns.hints({"x": cell}).get("x")) for cell in cells]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.decimals(-(10**7), 10**7, places=3), min_size=1, max_size=4),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from([",.0f", ",.2f", ",.3f", ".3f"]),
)
def test_a_column_of_numbers_is_read_right_or_refused_as_ambiguous(numbers, marks, form):
    cells = [format(number, form).translate(str.maketrans(",.", marks)) for number in numbers]
    try:
        found = read_column(cells, read_number)
    except TwoWays:
        assert form != ",.2f"
    else:
        assert found == [Decimal(format(number, form.lstrip(","))) for number in numbers]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.dates(date(1900, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y"]),
)
def test_a_column_of_dates_is_read_right_or_refused_as_ambiguous(days, form):
    try:
        found = read_column([day.strftime(form) for day in days], read_datetime)
    except TwoWays:
        assert max(day.day for day in days) <= 12
    else:
        assert [moment.date() for moment in found] == days


def test_the_parsing_libraries_load_only_when_used():
    code = "import sys, covey.cli.task_files; print({'babel', 'dateutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
