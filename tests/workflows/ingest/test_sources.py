"""Files as people really save them."""

import bz2
import gzip
import io
import json
import lzma
import uuid

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.ingest import EmbedJob

ROWS = [("a", 'Café, "au lait"'), ("b", "two\nlines")]
CSV = 'id,text\na,"Café, ""au lait"""\nb,"two\nlines"\n'
JSONL = '{"id":"a","text":"Café, \\"au lait\\""}\n{"id":"b","text":"two\\nlines"}\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, encoding="utf-8", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        out = tmp_path.parent / "vectors.jsonl"
        job = EmbedJob(tmp_path / name, out, model="m", encoding=encoding, **options)
        rows = [
            line if place in block.bad else (block.ids[place], block.needed[0][place])
            for block in job.read()
            for place, line in enumerate(block.lines)
        ]
        read.notices = job.notices
        return rows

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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", JSONL)])
def test_a_byte_order_mark_names_the_encoding(read, name, content, encoding):
    mark = "\ufeff" if encoding.endswith("be") else ""
    assert read(name, (mark + content).encode(encoding)) == ROWS


def test_an_invalid_byte_fails_only_its_row(read):
    assert read("a.txt", b"tea\ncaf\xe9\nmilk\n") == [(1, "tea"), 2, (3, "milk")]
    assert read("a.csv", b'id,text\n1,"a\n\xff"\n2,b\n') == [2, ("2", "b")]
    assert read("a.jsonl", b'{"text":"a","x":"\xff"}\n{"text":"b"}\n') == [1, (2, "b")]
    pyarrow.parquet.write_table(pyarrow.table({"text": [b"\xff", b"b"]}), sink := io.BytesIO())
    assert read("a.parquet", sink.getvalue()) == [1, (2, "b")]


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("ZST", zstandard.compress),
    ],
)
def test_compressed_files_are_read_to_their_end(read, ending, compress):
    first, second = JSONL.encode().splitlines(keepends=True)
    assert read(f"a.jsonl.{ending}", compress(first) + compress(second)) == ROWS
    pandas.DataFrame(ROWS, columns=["id", "text"]).to_parquet(sink := io.BytesIO())
    assert read(f"a.parquet.{ending}", compress(sink.getvalue())) == ROWS


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_of_any_length_is_read(read, indent):
    rows = [{"id": n, "text": f"[{n}], {{" * 40} for n in range(5000)]
    wanted = [(row["id"], row["text"]) for row in rows]
    assert read("a.json", json.dumps(rows, indent=indent)) == wanted
    assert read("b.json", "".join(json.dumps(row, indent=1) for row in rows[:3])) == wanted[:3]


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\r\na\t"Café, ""au lait"""\r\nb\t"two\nlines"\r\n'.encode("utf-16"),
        'Export\t\n\t\nID\tText\na\t"Café, ""au lait"""\nb\t"two\nlines"\n',
        CSV,
    ],
)
def test_a_table_that_is_saved_as_text_is_a_table(read, content):
    assert read("a.txt", content) == ROWS


def test_prose_is_not_taken_for_a_table(read):
    lines = ["We take voice, text, and video", "\tAn indented line", "text", "name, id, age"]
    assert read("a.txt", "\n".join(lines)) == list(enumerate(lines, 1))
    assert read("a.txt", "1\tone\n2\ttwo\n", format="lines") == [(1, "1\tone"), (2, "2\ttwo")]


@pytest.mark.parametrize("ids", [[0, 1, 2], [30, 20, 10], [5, 9, 7], range(3)])
def test_a_pandas_index_gives_the_ids(read, tmp_path, ids):
    pandas.DataFrame({"id": ids, "text": list("abc")}).set_index("id").to_parquet(tmp_path / "a.pq")
    assert read("a.pq") == list(zip(ids, "abc", strict=True))


@pytest.mark.parametrize("name", ["_id", "chunk_id", "docId"])
def test_row_numbers_are_announced_with_the_column_that_may_be_meant(read, name):
    assert read("a.csv", f"paid,{name},text\nno,x,one\n") == [(1, "one")]
    (notice,) = read.notices
    assert "row numbers, from 1" in notice and f"{name!r}, name it with --id-column" in notice
    assert (read("a.csv", id_column=name), read.notices) == ([("x", "one")], [])


def test_repeated_ids_are_announced(read):
    rows = "".join(f"{n % 2999},text\n" for n in range(3001))
    assert len(read("a.csv", f"id,text\n{rows}")) == 3001
    (notice,) = read.notices
    assert "as 2 rows. The first is '0', at line 3001" in notice


def test_a_folder_is_read_in_order_without_its_hidden_files(read, tmp_path):
    frame = pandas.DataFrame({"id": [1, 2, 3], "text": list("abc"), "lang": ["en", "de", "en"]})
    frame.to_parquet(tmp_path / "set", partition_cols=["lang"])
    for name in ("_SUCCESS", ".part.crc", "README.md"):
        (tmp_path / "set" / name).write_text("no rows")
    assert read("set") == [(2, "b"), (1, "a"), (3, "c")]
    assert "README.md" in read.notices[0]
    assert read("set", id_column="lang") == [("de", "b"), ("en", "a"), ("en", "c")]


def test_rows_without_ids_are_named_by_file_if_there_are_several(read, tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "b.txt").write_text("\ntwo\n")
    (tmp_path / "c.csv").write_text("")
    assert read("") == [(f"{tmp_path}/a.txt:1", "one"), (f"{tmp_path}/b.txt:2", "two")]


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
        ("a.csv", CSV, {"id_column": "key"}, "no column 'key'.*--id-column"),
        ("a.csv", CSV, {"encoding": "klingon"}, "not a text encoding"),
        ("a.txt", "1\tone\n2\ttwo\n", {}, "could be a table.*--format lines"),
        ("a.txt", "key\tbody\n1\tone\n", {}, "could be a table.*--text-column"),
        ("a.txt", "Text\none\ntwo\n", {}, "could be a table"),
        ("a.txt.gz", gzip.compress(b"one\n" * 999)[:-9], {}, "Cannot read"),
        ("a.txt.zst", zstandard.compress(b"one\n" * 999)[:-3], {}, "Cannot read"),
        ("a.txt.xz", lzma.compress(b"one\n" * 999)[:-30], {}, "Cannot read"),
        ("a.csv", CSV, {"keep": ["title"]}, "no column 'title'.*--keep"),
        ("a.jsonl", JSONL, {"keep": ["title"]}, "no column 'title'.*--keep"),
        ("a.csv", "id,text,embedding\n1,x,y\n", {"keep": None}, "a column 'embedding'"),
        ("a.csv", "id,key,text\n1,2,x\n", {"keep": None, "id_column": "key"}, "cannot be kept"),
        ("a.csv", "id,text\n", {}, "has no rows"),
        ("a.jsonl", '{"content":"x"}\n', {}, "--text-column.*'content'"),
        ("a.json", '[{"text":"x"},\n{"text":}]', {}, "line 2 is not valid JSON"),
        ("a.json", '```json\n[\n{"text":"x"}\n]\n```', {}, "text above its array"),
        ("a.json", '[{"text":"x"},', {}, "before its array is closed"),
        ("a.parquet", "text", {}, "as Parquet"),
        ("a.xlsx", "", {}, "--format"),
        ("absent.txt", None, {}, "Cannot read"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, options, said):
    with pytest.raises(SetupError, match=said):
        read(name, content, **options)
