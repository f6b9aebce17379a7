"""Whatever a file holds, reading gives valid records or our own error."""

import csv
import gzip
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_rlhf.common import UserError, as_json
from lit_rlhf.data.reading import ReadOptions, read
from lit_rlhf.data.writing import record_as_row
from lit_rlhf.records import Label
from tests.data.test_split import split_by_prompt

pytestmark = pytest.mark.timeout(300)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("LIT_RLHF_FUZZ_EXAMPLES", "300")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}]
OTHER_TURNS = [TURNS[0], {"role": "assistant", "content": "No"}]
ABC = {"q": "p", "a": "x", "b": "y", "c": "z", "v": [1, 2, 0]}
THREE = {"prompt": "q", "responses": ["a", "b", "c"]}
LAYOUTS = [
    ({"instruction": "p", "input": "i", "output": "o"}, None),
    ({"messages": TURNS}, None),
    ({"prompt": "p", "responses": ["a", "b"], "best": 1, "format_version": 1}, None),
    ({"prompt": "p", "responses": ["a", "b"], "ranks": [1, 0]}, None),
    ({"prompt": "p", "completion": "a", "label": True}, None),
    ({"chosen": TURNS, "rejected": OTHER_TURNS}, None),
    ({"chosen": "It is a", "rejected": "It is b"}, None),
    ({"info": {"post": "p"}, "summaries": [{"text": "a"}, {"text": "b"}], "choice": 0}, None),
    ({"query": "p", "sample0": "a", "sample1": "b", "difference": 1}, None),
    ({"conversation_a": TURNS, "conversation_b": OTHER_TURNS, "winner": "model_a"}, None),
    ({"prompt": "p", "response_1": "a", "response_2": "b", "preference_strength": 1}, None),
    (ABC, THREE | {"best": "v[2]"}),
    (ABC, THREE | {"scores": "v"}),
    (ABC, THREE | {"pairs": "v", "values": {1: "first", 2: "second", 0: "tie"}}),
    (ABC, {"prompt": [0, 1], "ranked": [2, 3]}),
    (ABC, {"prompt": "q", "response": "a", "score": "v"}),
]


def files():
    rows = [{"prompt": f"Café,\n{n}", "responses": ["a", 'b"'], "best": n % 2} for n in range(3)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    table = 'Title;;\nprompt;response;score\n"Café\nau lait";"a ""b""";3,5\nTea;c;1\n'
    parquet = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    return [
        ("a.jsonl", lines.encode()),
        ("a.jsonl.gz", gzip.compress(lines.encode(), mtime=0)),
        ("a.json", json.dumps(rows, indent=1).encode()),
        ("a.json", json.dumps({"data": rows}).encode()),
        ("a.csv", table.encode()),
        ("a.csv", table.encode("utf-16")),
        ("a.tsv", table.replace(";", "\t").encode("utf-8-sig")),
        ("a.txt", b"one\ntwo\n"),
        ("a.parquet", parquet.getvalue().to_pybytes()),
    ]


wanted = st.sampled_from(["any", "labels", "prompts", "demonstrations"])
debris = st.binary(max_size=4) | st.sampled_from([bytes([byte]) for byte in b'"\n\r,;\t[]{}\\\0\xff'])
# No list of integers alone: it would be taken for token ids, and a tokenizer would be fetched.
leaves = st.sampled_from(
    [None, True, "", " ", "[", "[1]x", "1,5", 0.0, 1.0, 2.0, -1.0, 1e308, float("nan"), *TURNS]
)
values = (
    st.integers(-1, 3)
    | st.just(10**400)
    | st.recursive(
        leaves | st.text(max_size=4),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["role", "content", "text", "post"]), inner)
        ),
        max_leaves=4,
    )
)


def check(source, options, wanted):
    """What was read, or None if it was refused."""
    try:
        reading = read(source, options, wanted, keep_rows=True)
    except UserError:
        return None
    json.dumps(reading.originals, allow_nan=False)
    assert len(reading.originals) == len(reading.records) >= reading.rows - reading.skipped.total() > 0
    assert sum(map(len, split_by_prompt(reading.records, 1, 1, seed=0))) == len(reading.records)
    rows = json.loads(json.dumps([as_json(record_as_row(record)) for record in reading.records]))
    if isinstance(reading.records[0], Label):
        again = read(rows, ReadOptions(), "labels")
        assert (again.records, again.fingerprint) == (reading.records, reading.fingerprint)
    else:
        assert all(example.prompt for example in reading.records) and reading.fingerprint
    return reading


@seeded
@given(
    file=st.sampled_from(files()),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 5, 9999]), debris), min_size=1, max_size=3
    ),
    lenient=st.booleans(),
    wanted=wanted,
)
def test_damaged_bytes(saved, file, edits, lenient, wanted):
    name, data = file
    assert check(saved(name, data), ReadOptions(skip_bad_rows=lenient), "any")
    for where, removed, inserted in edits:
        start = int(where * len(data))
        data = data[:start] + inserted + data[start + removed :]
    check(saved(name, data), ReadOptions(skip_bad_rows=lenient), wanted)


@seeded
@given(where=st.floats(0, 0.99), inserted=st.text('{}[]",:x0\\ ', max_size=4), removed=st.integers(0, 5))
def test_damage_to_one_line_costs_no_other(saved, where, inserted, removed):
    lines = [json.dumps({"prompt": f"question {number}", "answer": number}) for number in range(5)]
    start = int(where * len(lines[2]))
    lines[2] = lines[2][:start] + inserted + lines[2][start + removed :]
    reading = check(saved("a.jsonl", "\n".join(lines)), ReadOptions(skip_bad_rows=True), "prompts")
    assert {f"question {number}" for number in (0, 1, 3, 4)} <= {each.prompt for each in reading.records}


@seeded
@given(
    layout=st.sampled_from(LAYOUTS),
    field=st.integers(0, 11),
    value=values,
    alone=st.booleans(),
    wanted=wanted,
)
def test_a_wrong_value_in_any_field(layout, field, value, alone, wanted):
    row, columns = layout
    damaged = row | {list(row)[field % len(row)]: value}
    options = ReadOptions(columns, skip_bad_rows=True)
    check([damaged] if alone else [damaged, row], options, wanted)
    sound, beside = (check(rows, options, "any") for rows in ([row], [row] * 200 + [damaged]))
    assert beside is None or beside.records[: len(sound.records)] == sound.records


cell = st.text(st.sampled_from("ab é,;\t|\"'\n0"), min_size=1, max_size=8).filter(str.strip)


@seeded
@given(rows=st.lists(st.tuples(cell, cell), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_saves_comes_back(saved, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "response"), *rows])
    # Tabs inside cells may pass for rows.
    has_tabs = delimiter == "\t" and any("\t" in cell for row in rows for cell in row)
    options = ReadOptions(file_options={"quotes": True} if has_tabs else None)
    records = read(saved("a.csv", text.getvalue()), options, "demonstrations").records
    assert [(example.prompt, example.response) for example in records] == rows
