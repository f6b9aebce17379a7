"""Images as data files hold them."""

import base64
from pathlib import Path

import pytest
from PIL import Image

from lit_rlhf import PromptDataModule, UserError
from lit_rlhf.data.reading import ReadOptions, read_examples, read_labels
from lit_rlhf.records import images
from lit_rlhf.records.images import Picture, parts_in, pictures_of
from tests.harness import run_cli, write_rows
from tests.pictures import encoded, picture

FIRST, SECOND = encoded(picture(0)), encoded(picture(1))
ONE, OTHER = Picture.of(FIRST), Picture.of(SECOND)
URL = "data:image/png;base64," + base64.b64encode(FIRST).decode()
TEXT = {"type": "text", "text": "What is it?"}


@pytest.fixture(autouse=True)
def files():
    Path("data/pictures").mkdir(parents=True)
    for name, content in {"a.png": FIRST, "b.png": SECOND, "bare": FIRST, "cut.png": FIRST[:200]}.items():
        Path("data/pictures", name).write_bytes(content)


def read(row, **options):
    return read_examples(write_rows("data/rows.jsonl", [row]), ReadOptions(**options)).records[0]


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What is it?", "image": "pictures/a.png"},
        {"prompt": "What is it?", "Image Path": " pictures/bare"},
        {"prompt": "What is it?", "images": ["pictures/a.png", None]},
        {"prompt": "What is it?", "image": URL},
        {"prompt": "What is it?", "image": URL.partition(",")[2]},
        {"prompt": "<image>What is it?", "images": [{"path": "pictures/a.png", "bytes": None}]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat is it?"}], "image": "pictures/a.png"},
        {"messages": [{"role": "user", "content": "What is it?", "images": ["pictures/a.png"]}]},
        asking({"type": "image", "text": None}, TEXT) | {"images": ["pictures/a.png"]},
        asking({"type": "image", "image": "pictures/a.png"}, TEXT),
        asking({"type": "image_url", "image_url": {"url": URL}}, TEXT),
    ],
)
def test_every_spelling_gives_the_same_prompt_and_columns(row):
    example = read(row)
    assert example.prompt == [{"role": "user", "content": "What is it?", "images": [ONE]}]
    assert (example.columns["image"], example.columns["images"]) == (ONE, [ONE])
    assert read_examples([example]).records == [example]


def test_csv_parquet_datasets_and_python_objects_give_the_same_pixels(monkeypatch):
    import datasets

    # An image's bytes do not count as text.
    monkeypatch.setattr("lit_rlhf.data.formats.columnar.MAX_ROW_CHARACTERS", 500)
    Path("data/rows.csv").write_text("Prompt;Photo\nWhat is it?;pictures/a.png\n")
    dataset = datasets.Dataset.from_dict({"prompt": ["What is it?"], "image": [picture(0)]})
    dataset.to_parquet("rows.parquet")
    sources = [
        dataset,
        "rows.parquet",
        *([{"prompt": "What is it?", "image": each}] for each in (FIRST, picture(0))),
    ]
    examples = [read_examples(each).records[0] for each in sources]
    examples += read_examples("data/rows.csv", ReadOptions(columns={"images": "Photo"})).records
    assert [pictures_of(each.prompt)[0].open().tobytes() for each in examples] == [picture(0).tobytes()] * 5


def test_images_keep_their_places_in_the_text_and_the_turns():
    turns = [("user", "Is <image> like<image>?"), ("assistant", "No."), ("user", "And this?\n<image>")]
    row = {"prompt": [{"role": role, "content": text} for role, text in turns]}
    prompt = read(row | {"images": [f"pictures/{name}.png" for name in "abb"]}).prompt
    assert list(map(parts_in, prompt)) == [["Is ", ONE, " like", OTHER, "?"], ["No."], ["And this?", OTHER]]


def test_labels_take_images():
    row = {"prompt": "Which?", "chosen": "a", "rejected": "b", "images": ["pictures/b.png"]}
    reading = read_labels(write_rows("data/pairs.jsonl", [row]))
    assert pictures_of(reading.records[0].prompt) == [OTHER] and not reading.notices(rewards=False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "pictures/c.png"}, r"data/pictures/c\.png does not exist"),
        ({"image": "pictures/123"}, "data/pictures/123 does not exist"),
        ({"image": "pictures/a.png", "images": ["pictures/b.png"]}, "image and images differ"),
        ({"image": "pictures/cut.png"}, r"cut\.png is damaged"),
        ({"image": "data:image/png;base64,AAAA"}, "of 3 bytes is damaged"),
        ({"image": "data:image/png;base64,A"}, "not valid base64"),
        ({"images": [7]}, "It is 7, which is not a path"),
        ({"image": "http://127.0.0.1:9/a.png?key=secret"}, r"9/a\.png is a URL\. To download it"),
        ({"prompt": "<image><image>", "image": "pictures/a.png"}, "places for 2 images, and the row has 1"),
        ({"prompt": "<image> What?", "image": None}, "with <image>, and has none"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image"}]}]},
            "places for 1 image, and the row has 0",
        ),
        ({"prompt": [{"role": "system", "content": [{"type": "image"}]}]}, "only the user's messages"),
    ],
)
def test_a_bad_image_is_a_broken_row(row, message):
    file = write_rows(
        "data/rows.jsonl", [{"prompt": "Fine.", "image": "pictures/a.png"}, {"prompt": "What?"} | row]
    )
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}"):
        read_examples(file)
    reading = read_examples(file, ReadOptions(skip_bad_rows=True))
    assert (len(reading.records), reading.skipped.total()) == (1, 1)


def test_a_huge_image_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 24 * 16 - 1)
    with pytest.raises(UserError, match=r"line 1: .*cut\.png has more than 383 pixels"):
        read({"prompt": "What?", "image": "pictures/cut.png"})


def test_a_url_is_fetched_only_on_request():
    import fsspec

    fsspec.filesystem("memory").pipe("/pictures/a.png", FIRST)
    row = {"prompt": "What?", "image": "memory://pictures/a.png"}
    assert read(row, file_options={"fetch_images": True}).columns["image"] == ONE


def test_an_image_that_changes_after_the_check_is_noticed():
    example = read({"prompt": "What?", "image": "pictures/a.png"})
    Path("data/pictures/a.png").write_bytes(SECOND)
    with pytest.raises(UserError, match=r"a\.png has changed since it was checked"):
        example.columns["image"].open()


def test_an_image_is_read_as_a_viewer_shows_it():
    def pixels(image, kind="PNG", **options):
        opened = Picture.of(encoded(image, kind, **options)).open()
        return opened.size, list(opened.tobytes())

    wide, exif = Image.frombytes("RGB", (2, 1), bytes([1, 2, 3, 4, 5, 6])), Image.Exif()
    exif[0x0112] = 8  # shown turned to the left, so the right pixel is on top
    assert pixels(wide, exif=exif) == ((1, 2), [4, 5, 6, 1, 2, 3])
    assert pixels(Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 0, 9, 8, 7, 255])))[1] == [
        255,
        255,
        255,
        9,
        8,
        7,
    ]
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert pixels(palette, transparency=1)[1] == [10, 20, 30, 255, 255, 255]
    assert pixels(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF")[1] == [0, 255, 255]
    assert pixels(Image.new("I;16", (1, 1), 128 * 256))[1] == [128] * 3


def test_rows_that_differ_only_in_their_image_are_different_prompts():
    rows = [{"prompt": "How many?", "image": picture(seed // 2)} for seed in range(40)]
    (data := PromptDataModule(rows, val_size=4)).setup()
    train, val = ({each.columns["image"] for each in data.splits[side]} for side in ("train", "val"))
    assert (len(train), len(val), train & val) == (16, 4, set())


def test_inspect_shows_the_images_and_their_tokens(seeing, capsys):
    file = write_rows(
        "data/rows.jsonl", [{"prompt": "the film", "image": "pictures/a.png", "response": "good"}]
    )
    run_cli("inspect", file)
    shown = capsys.readouterr().out
    assert "1 distinct in 1 prompt, the largest 24 × 16" in shown and "[image of 24 × 16] the film" in shown
    run_cli("inspect", file, "--model", seeing("llava"))
    assert "<user> <image>×4 the film <end> <assistant>⟦good <end>⟧" in capsys.readouterr().out
    run_cli("inspect", file, "--jsonl")
    Path("again.jsonl").write_text(capsys.readouterr().out)
    assert read_examples("again.jsonl").records == read_examples(file).records


def test_what_generate_writes_reads_back_with_the_same_images(seeing):
    rows = [
        {"prompt": "the film", "image": "pictures/b.png"},
        {"prompt": [asking({"type": "image", "image": URL}, TEXT)["messages"][0]]},
    ]
    for number, source in enumerate([write_rows("data/rows.jsonl", rows), "shipped:shapes"]):
        output = f"answers{number}.jsonl"
        run_cli(
            "generate",
            "--model",
            seeing("llava"),
            "--input",
            source,
            "--output",
            output,
            "--limit",
            2,
            "--max_new_tokens",
            1,
        )
        assert [each.prompt for each in read_examples(output).records] == [
            each.prompt for each in read_examples(source).records[:2]
        ]


def test_an_image_that_the_prompt_would_lack_is_refused():
    question, answer = (
        asking({"type": "image", "image": URL}, TEXT)["messages"][0],
        {"role": "assistant", "content": "A cat."},
    )
    opening, other = {"role": "user", "content": "Hello."}, {"role": "assistant", "content": "A dog."}
    for reader, row, message in [
        (
            read_examples,
            {"prompt": "What?", "messages": [question, answer]},
            "'messages' holds an image that the prompt lacks",
        ),
        (
            read_labels,
            {"prompt": "What?", "completion": [question, answer], "label": True},
            "'completion' holds an image",
        ),
        (
            read_labels,
            {"prompt": "What?", "responses": [[question, answer], [question, other]], "best": 0},
            "'responses' holds",
        ),
        (
            read_labels,
            {"chosen": [opening, answer, question, answer], "rejected": [opening, other]},
            "after the two sides differ",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            reader([row])


def test_a_column_of_text_that_is_called_image_stays_text_and_is_named():
    reading = read_examples([{"prompt": "Mend the <image> tag.", "image": "python:3.11"}])
    assert reading.records[0].prompt == "Mend the <image> tag."
    assert "The column image is read as text" in reading.notices(rewards=True)[0]


def test_a_row_without_an_image_has_the_form_of_the_others():
    first, second = read_examples([{"prompt": "Hello."}, {"prompt": "What?", "image": FIRST}]).records
    assert first.prompt == [{"role": "user", "content": "Hello."}] and second.prompt[0]["images"] == [ONE]
