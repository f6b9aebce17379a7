"""The encoding and the delimiter are found however short or odd the file is."""

import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from lit_rlhf.common import UserError
from lit_rlhf.data.reading import ReadOptions, read_examples, read_labels

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

NAMES_THE_OPTION = r"--data.file_options '\{encoding:"
ENGLISH = ["The film was", "Well, then", "It is good; I think", 'Say "tea"', "a | b", "'Tis the season"]
WESTERN = ["é", "«Été»", "Hyvää päivää", "© 2020 ™", "“Größe” – 5 €", "ação", "—————", "«\xa0À\xa0»"]
RUSSIAN = ["Привет, друзья", "Как дела сегодня?", "Это хороший фильм"]


@st.composite
def lines_with(draw, phrases):
    """One or more of `phrases`, among no English lines or many."""
    lines = draw(st.lists(st.sampled_from(phrases), min_size=1, max_size=4))
    return draw(st.permutations(lines + ENGLISH * draw(st.sampled_from([0, 1, 10]))))


def prompts(path, **file_options):
    return [each.prompt for each in read_examples(path, ReadOptions(file_options=file_options)).records]


@seeded
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
@example(text="Я не знаю")
@example(text="coding: cp1252 é")
@example(text="\u202e")
def test_valid_utf8_is_read_as_utf8(saved, text):
    assert prompts(saved("a.txt", f"<{text}>"), format="txt") == [f"<{text}>"]


@seeded
@given(
    lines=lines_with(WESTERN),
    encoding=st.sampled_from(["cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    pack=st.sampled_from([bytes, gzip.compress]),
    name=st.sampled_from(["a.txt", "a.txt.gz"]),
)
def test_western_text_in_each_encoding_whatever_the_name(saved, lines, encoding, pack, name):
    assert prompts(saved(name, pack("".join(f"{line}\r\n" for line in lines).encode(encoding)))) == lines


@seeded
@given(lines=lines_with(RUSSIAN))
def test_another_code_page_is_refused_until_it_is_named(saved, lines):
    path = saved("a.txt", "\n".join(lines).encode("cp1251"))
    with pytest.raises(UserError, match=f"UTF-8.*{NAMES_THE_OPTION}"):
        prompts(path)
    assert prompts(path, encoding="cp1251") == lines


@seeded
@given(lines=lines_with(WESTERN + RUSSIAN), damage=st.sampled_from([b"\xc3", b"\xe2\x80", b"\xff"]))
def test_damaged_utf8_is_not_taken_for_windows_1252(saved, lines, damage):
    with pytest.raises(UserError, match=f"line {len(lines) + 1}: .*not UTF-8.*{NAMES_THE_OPTION}"):
        prompts(saved("a.txt", "\n".join([*lines, "cut "]).encode() + damage))


@seeded
@given(
    lines=lines_with(WESTERN),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from([[], [["My ratings"]], [["Ratings of May", ""], []]]),
)
def test_the_delimiter_is_found_under_a_title(saved, lines, delimiter, title):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [*title, ["Prompt", "ID"], *([line, 1] for line in lines)]
    )
    assert prompts(saved("a.csv", text.getvalue())) == lines


def test_a_last_row_can_show_how_the_winners_are_numbered():
    rows = [{"prompt": f"p{number}", "a": "x", "b": "y", "won": 1} for number in range(300)]
    options = ReadOptions(columns={"responses": ["a", "b"], "best": "won"})
    labels = read_labels(iter([*rows, rows[0] | {"won": 2}]), options).records
    assert [label.best for label in labels] == [0] * 300 + [1]
