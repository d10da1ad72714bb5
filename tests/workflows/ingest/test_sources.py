"""Files as people really save them."""

import uuid

import pyarrow
import pyarrow.parquet
import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.ingest.formats.columns import Columns
from carpool.workflows.ingest.formats.lines import BadRow
from carpool.workflows.ingest.formats.sources import read_texts

ROWS = [("a", 'Café, "au lait"'), ("b", "two\nlines")]
CSV = 'id,text\na,"Café, ""au lait"""\nb,"two\nlines"\n'
JSONL = '{"id":"a","text":"Café, \\"au lait\\""}\n{"id":"b","text":"two\\nlines"}\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, encoding="utf-8", **columns):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_texts(tmp_path / name, None, encoding, Columns(**{"text": "text"} | columns))
        return [row.line if isinstance(row, BadRow) else (row.id, row.text) for row in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("id,text", " ID , Text "),
        'id;text\na;"Café, ""au lait"""\nb;"two\nlines"',
        'id\ttext\na\t"Café, ""au lait"""\nb\t"two\nlines"\n',
        'id, text\na, "Café, ""au lait"""\nb, "two\nlines"\n',
        'id,text,,\na,"Café, ""au lait""",,\n,,,\n\nb,"two\nlines"\n',
        "Export of the help centre,\n,\n" + CSV,
        "Text\n\n" + CSV,
        "sep=,\n" + CSV,
        "Report,2026-01-01\n" + CSV,
        CSV.replace("b,", "id,text\nb,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert read("texts.csv", content) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
        JSONL.replace('"id"', '"ID"').replace('"text"', '"Text"'),
        JSONL.replace("{", '{"score":NaN,').strip(),
    ],
)
def test_jsonl_reads_the_same_however_it_was_saved(read, content):
    assert read("TEXTS.JSONL", content) == ROWS


@pytest.mark.parametrize(
    ("separator", "text"),
    [("\t", "We take voice, text, and video"), (",", "Call; text; or write"), (",", "a|text|b")],
)
def test_a_row_that_says_text_is_not_the_header(read, separator, text):
    rows = [("1", text), ("2", text.replace("text", "fax"))]
    assert read("a.csv", "\n".join(map(separator.join, [("id", "text"), *rows]))) == rows


def test_a_header_that_could_be_either_of_two_lines_is_refused(read):
    with pytest.raises(SetupError, match="Line 1 and line 3"):
        read("a.csv", "text\nfirst\nimage, text, audio\nred, green, blue\n")


def test_rows_without_ids_are_numbered(read):
    assert read("a.csv", "text\none, two\n\nthree; four\n") == [(1, "one, two"), (2, "three; four")]
    assert read("a.csv", "sep=,\n# Exported today\ntext\none\n") == [(1, "one")]
    assert read("a.jsonl", '{"text":"one"}\n{"text":" two"}\n') == [(1, "one"), (2, " two")]
    assert read("a.txt", "one\r\n\r\n two\u2028more\n") == [(1, "one"), (3, " two\u2028more")]


def test_a_lone_column_loses_no_row_and_keeps_its_numbers(read):
    assert read("a.csv", "text\nsms\ntext\nfax\n") == [(1, "sms"), (2, "text"), (3, "fax")]
    assert read("a.csv", 'text\none\n""\nthree\n') == [(1, "one"), 3, (3, "three")]


def test_ids_keep_their_spelling(read):
    assert read("a.csv", "id,text\n007,x\n1e3,y\n") == [("007", "x"), ("1e3", "y")]
    content = '{"id":12345678901234567890123,"text":"x"}\n{"id":2.0,"text":"y"}\n'
    assert read("a.jsonl", content) == [(12345678901234567890123, "x"), (2, "y")]


def test_bad_rows_are_named_by_line_and_the_rest_is_read(read):
    table = 'id,text\n1,"two\nlines"\n2,a,b\n3\n,x\n5,\n6,"a" b\n8,last\n'
    assert read("a.csv", table) == [("1", "two\nlines"), 4, 5, 6, 7, 8, ("8", "last")]
    rows = [
        *('{"text":"x"}', '{"id":2}', '{"id":3,"text":7}', '{"id":[4],"text":"x"}', "5", "{"),
        *('{"id":7,"text":"\\ud800"}', "[" * 100_000, '{"id":9,"text":"last"}'),
    ]
    assert read("a.jsonl", "\n".join(rows)) == [*range(1, 9), (9, "last")]


def test_another_encoding_is_read_when_it_is_named(read):
    for encoding in ("utf-16", "cp1252"):
        assert read("a.csv", CSV.encode(encoding), encoding) == ROWS


def test_parquet_ids_and_gaps(read, tmp_path):
    name = uuid.uuid4()
    table = pyarrow.table({"Id": [name] * 3, "text": [b"one", None, b"three"], "other": [1, 2, 3]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read("a.parquet") == [(str(name), "one"), 2, (str(name), "three")]


@pytest.mark.parametrize(
    ("name", "content", "options", "said"),
    [
        ("a.csv", "id,body\n1,x\n", {}, "no column 'text'.*'id', 'body'"),
        ("a.csv", "id,kind,body\n1,text,x\n2,text,y\n", {}, "no column 'text'.*'body'"),
        ("a.csv", "id,text,text\n1,x,y\n", {}, "More than one column"),
        ("a.csv", CSV, {"id": "key"}, "no column 'key'.*--id-column"),
        ("a.csv", CSV, {"encoding": "klingon"}, "not a text encoding"),
        ("a.txt", "one\ntwo\n".encode("utf-16"), {}, "--encoding utf-16"),
        ("a.txt", b"caf\xe9\ntea\n", {}, "--encoding cp1252"),
        ("a.txt", b"tea\ncaf\xe9\n", {}, "--encoding cp1252"),
        ("a.jsonl", '{"content":"x"}\n', {}, "--text-column.*'content'"),
        ("a.json", '[{"text":"x"}]', {}, "not JSONL"),
        ("a.parquet", "text", {}, "as Parquet"),
        ("a.xlsx", "", {}, "--format"),
        ("absent.txt", None, {}, "Cannot read"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, options, said):
    with pytest.raises(SetupError, match=said):
        read(name, content, **options)
