import io

import pytest

from covey.protocol.tables.files import Row, TableError, read_json_lines, read_rows, write_csv

CLEAN = [{"doc_id": "1", "text": "a, b"}, {"doc_id": "2", "text": "c"}]


@pytest.fixture
def save(tmp_path):
    def write(text, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("required", [(), ("doc_id", "text")])
@pytest.mark.parametrize(
    "text",
    [
        'doc_id,text\n1,"a, b"\n2,c',
        '\ufeffdoc_id,text\r\n1,"a, b"\r\n2,c\r\n',
        'doc_id,text\r1,"a, b"\r2,c\r',
        ',doc_id,text\n0,1,"a, b"\n1,2,c',
        "doc_id;text\n1;a, b\n2;c\n",
        "sep=;\ndoc_id;text\n1;a, b\n2;c\n",
        "doc_id\ttext\n1\ta, b\n2\tc\n",
        ' Doc ID , TEXT\n1, "a, b"\n2 , c \n',
        '\n\ndoc_id,text\n\n1,"a, b"\n,\n2,c\n\n',
        'Documents\nMarch\n\ndoc_id,text\n1,"a, b"\n2,c\n',
        'Documents\nExported 14 March\ndoc_id,text\n1,"a, b"\n2,c\n',
        '# from the archive, by Ann\ndoc_id,text\n1,"a, b"\n2,c\n',
        'Source:,archive\nRows:,2\ndoc_id,text\n1,"a, b"\n2,c\n',
        "Documents, as of March\ndoc_id;text\n1;a, b\n2;c\n",
        'doc_id,text\n1,"a, b"\n\ufeffdoc_id,text\n2,c\n',
        '```csv\ndoc_id,text\n1,"a, b"\n2,c\n```\n',
        "Documents\nBy: Ann\ndoc_id;text\n1;a, b\n2;c\n",
        'Documents,,\nBy,,\ndoc_id,text,\n1,"a, b",\n2,c,\n',
        'Documents,\ndoc_id,text\n1,"a, b"\n2,c\n',
        'doc_id,text,,\n1,"a, b",,\ndoc_id,text,,\n2,c,,\n',
        '\ufeff{"doc_id": "1", "text": "a, b"}\r\n\r\n{"doc_id": "2", "text": "c"}',
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(save, text, required):
    assert [row.cells for row in read_rows(save(text), required)] == CLEAN


def test_known_names_find_the_header_under_any_title(save):
    path = save("Documents, as of March\nDOC-ID;Text\n1;a\n")
    (row,) = read_rows(path, ["docId"], ["text"])
    assert (row.line, row.cells) == (3, {"docId": "1", "text": "a"})


def test_an_empty_line_inside_a_cell_sets_no_title_apart(save):
    rows = read_rows(save('text\n"one\n\ntwo, three\nfour, five"\nsix\n'))
    assert [row.text("text") for row in rows] == ["one\n\ntwo, three\nfour, five", "six"]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("Title,,\nBy,Ann,\nname,qty,unit\na,2,kg\n", {"name": "a", "qty": "2", "unit": "kg"}),
        ("name;price, EUR\na;1,50\n", {"name": "a", "price,_eur": "1,50"}),
        ("# by Ann\ntext\na\n", {"text": "a"}),
        ("#,name\n1,a\n", {"#": "1", "name": "a"}),
    ],
)
def test_the_header_is_found_with_no_names_to_look_for(save, text, cells):
    assert [row.cells for row in read_rows(save(text))] == [cells]


@pytest.mark.parametrize(
    "above",
    ["Rechnungen;;\nErstellt;14.03.2026;Buchhaltung\n;;\n", "Bericht;März 2026;intern\n\n"],
)
def test_metadata_as_wide_as_the_table_is_skipped_where_the_signs_agree(save, above):
    rows = read_rows(save(above + "Kunde;Betrag;Datum\nA;1,50;14.03.2026\nB;3;01.02.2026\n"))
    assert [row.cells["kunde"] for row in rows] == ["A", "B"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Kundenliste,Stand März,intern\nkunde,ort,land\nA,Bonn,DE\n", 2),
        ("Customers, by region\nName,City\nAnn,Bonn\n", 2),
        ("Stand;März 2026\nKunde;Ort\nAnn;Bonn\n", 2),
        ("Kunden\n\nNachname\nAnn\n", 3),
        ("Customers\nName\nAnn\n", 2),
        ("Bericht,Verkauf\nVon,Ann\nWare,Menge\na,2\nb,3\n", 3),
    ],
)
def test_a_header_in_doubt_is_refused_until_a_name_or_its_line_is_given(save, text, line):
    with pytest.raises(TableError, match=f"header may be line 1 or line {line}.*--header-line"):
        list(read_rows(save(text)))
    first, *_ = read_rows(save(text), header_line=line)
    assert first.line == line + 1
    assert next(read_rows(save(text), likely=list(first.cells))).cells == first.cells
    assert next(read_rows(save(text), header_line=1)).line <= line


@pytest.mark.parametrize(
    "text",
    [
        "Name,City\nann,bonn\nBob,Wien\n",
        "Kunde,Ort\nAnn,Bonn\nBob,Wien\n\nCy,Rom\nDi,Bern\n",
        "Kunde,Ort\r\r\nAnn,Bonn\r\r\nBob,Wien\r\r\n",
        "who,score\nann,n/a\nbob,2\ncy,3\n",
        "who,score\nann,1\nbob,absent\ncy,3\ndi,4\n",
        "who,2025,2026\nann,1,2\nbob,3,4\n",
    ],
)
def test_an_ordinary_row_is_no_rival_to_the_header(save, text):
    assert next(read_rows(save(text))).cells.popitem()[0] in ("city", "ort", "score", "2026")


@pytest.mark.parametrize("line", [2, 9])
def test_a_header_line_that_is_empty_or_absent_is_refused(save, line):
    with pytest.raises(TableError, match=f"line {line}: there is no header"):
        list(read_rows(save("a\n\nb\n"), header_line=line))


def test_one_column_keeps_its_punctuation(save):
    rows = read_rows(save("question\nthis; or that\nhere; or there\n"))
    assert [row.text("question") for row in rows] == ["this; or that", "here; or there"]


@pytest.mark.parametrize(
    ("text", "required", "message"),
    [
        ("a,b\n1,2\n", ["c"], "line 1: found a, b, but no c"),
        ("a,A\n1,2\n", [], "line 1: 'a' appears twice"),
        ('a,b\n"x\ny",2\n1,2,3\n', [], "line 4: a cell has no column"),
        ("question\nthis, or that\nhere, or there\n", [], "line 2: a cell has no column"),
        ("name,note\nbob,hi, there\nal,x,5\n", [], "line 2: a cell has no column"),
        ("text\na, b, c\nd, e, f\n", [], "line 2: a cell has no column"),
        ("q\nfoo\n\nthis, that\nx, y\n", [], "line 4: a cell has no column"),
        ("a,b,,\nx,y,z,w\nq,r,s,t\n", [], "line 2: a cell has no column"),
        ('a,b\n1,"open\n2,3\n', [], "line 2: .*quotation marks"),
        ('{"a": 1}\n{"a": NaN}\n', [], "line 2: JSON is malformed"),
        ('{"a": 1}\n[1]\n', [], "line 2: this is not an object"),
        ('{"A": 1}\n{"b": 1}\n', ["a"], "line 2: found b, but no a"),
        ("a\né\n".encode("utf-16"), [], "not UTF-8"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(save, text, required, message):
    with pytest.raises(TableError, match=f"table.csv.*{message}"):
        list(read_rows(save(text), required))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TableError, match=r"absent\.csv: No such file"):
        list(read_rows(tmp_path / "absent.csv"))


def test_rows_come_before_the_rest_of_the_file_is_parsed(save):
    rows = read_rows(save("a,b\n" + "1,2\n" * 100 + '"broken'), ["a"])
    assert next(rows).cells == {"a": "1", "b": "2"}


def test_a_long_cell_is_read_whole(save):
    (row,) = read_rows(save("a,b\n1," + "x" * 500_000))
    assert len(row.text("b")) == 500_000


def test_json_lines_may_hold_any_value(save):
    assert list(read_json_lines(save('1\n\n"two"\n'))) == [(1, 1), (3, "two")]


@pytest.mark.parametrize("cell", ["0.5", "0,5", "50%", "5E-1", 0.5])
def test_numbers_are_read_as_people_write_them(cell):
    assert Row("f", 1, {"x": cell}).number("x") == 0.5


@pytest.mark.parametrize("cell", ["1,234", "nan", "high"])
def test_an_unclear_number_is_refused(cell):
    with pytest.raises(TableError, match=f"line 7: x is '{cell}'"):
        Row("f", 7, {"x": cell}).number("x")


def test_text_that_looks_like_a_formula_reads_back_as_it_was_written(tmp_path):
    with (path := tmp_path / "out.csv").open("w", newline="") as file:
        write_csv(file, ["a", "b", "c"], [["-5", "'tis", "'=1"]])
    assert [row.cells for row in read_rows(path)] == [{"a": "-5", "b": "'tis", "c": "'=1"}]


def test_written_text_cannot_run_as_a_formula():
    file = io.StringIO()
    write_csv(file, ["=a", "b"], [["@SUM(1)", -2], ["\t+1", {"k": 1}], [None, "plain"]])
    assert file.getvalue().split("\r\n") == [
        "\ufeff'=a,b",
        "'@SUM(1),-2",
        '\'\t+1,"{""k"":1}"',
        ",plain",
        "",
    ]
