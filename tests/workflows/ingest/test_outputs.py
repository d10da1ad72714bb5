"""Values that do not all have one type, on their way into Parquet."""

import pyarrow
import pyarrow.parquet
import pytest

from carpool.workflows.ingest.formats.outputs import Layout, widened, write_parquet
from carpool.workflows.ingest.output_schema import OutputSchema


@pytest.fixture
def written(tmp_path):
    def written(kind, *blocks):
        with (tmp_path / "out").open("wb") as file:
            write_parquet(file, ({"a": each} for each in blocks), Layout({"a": kind}, {}))
        return pyarrow.parquet.read_table(tmp_path / "out")["a"].to_pylist()

    return written


@pytest.mark.parametrize(
    ("blocks", "values"),
    [
        ([[1], ["x", None]], ["1", "x", None]),
        ([[1], [2**70]], ["1", str(2**70)]),
        ([[2**60], [0.5, float("nan")]], [2.0**60, 0.5, None]),
        ([[None], [True]], [None, True]),
        ([[{"x": 1}], [{"y": "z"}]], [{"x": 1, "y": None}, {"x": None, "y": "z"}]),
        ([[["a"]], [{"b": '"'}], ['"c"']], ['["a"]', '{"b":"\\""}', '"c"']),
        ([[1], ["a"], pyarrow.array(["b"], pyarrow.large_string())], ["1", "a", "b"]),
        ([pyarrow.array(["a"]).dictionary_encode(), ["b"]], ["a", "b"]),
        ([pyarrow.array([[1]]), ["b"]], ["[1]", "b"]),
    ],
)
def test_a_kept_column_loses_no_value(written, blocks, values):
    kind = None
    for block in blocks:
        kind = widened(kind, block)
    assert written(kind, *blocks) == values


def test_a_schemas_nested_fields_get_types_and_the_rest_is_json(written):
    item = {
        "type": "object",
        "properties": {
            "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "level": {"enum": [1, 2]},
            "free": {},
        },
    }
    listed = {"type": "array", "items": {"$ref": "#/$defs/Item"}}
    schema = OutputSchema({"type": "object", "properties": {"a": listed}, "$defs": {"Item": item}})
    answer = [{"count": 3.0, "level": 2, "free": {"x": [1]}, "other": 0}]
    assert written(schema.types["a"], [answer]) == [[{"count": 3, "level": 2, "free": '{"x":[1]}'}]]
