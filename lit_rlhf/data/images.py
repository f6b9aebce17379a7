"""A row's images, from its columns and its messages, checked and put in their places in the prompt."""

import io
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from lit_rlhf.common import UserError, counted, first_line, one_line, require
from lit_rlhf.data.messages import as_messages, image_in
from lit_rlhf.data.rows import BadRow
from lit_rlhf.data.values import is_blank, parse_list, shown
from lit_rlhf.records import Example, Message, Prompt
from lit_rlhf.records.conversations import as_turns, with_turns
from lit_rlhf.records.images import IMAGE_MARK, Picture, bytes_in, pictures_of

LONGEST_NAME = 1000  # longer text without a space is base64
# As LLaVA, LLaMA-Factory, ms-swift and verl mark an image's place, with the line break that parts it from the text.
_TAG = re.compile(r"^<image>\n|\n<image>$|<image>")


@dataclass
class ImageReader:
    """Reads images as files store them. A relative path starts from `folder`, that of the data file."""

    folder: Path = field(default_factory=Path)
    fetches: bool = False
    # By path or URL, as many rows may share an image.
    _known: dict[str, Picture] = field(default_factory=dict)

    def in_record(self, record: Any, cells: dict[str, Any]) -> Any:
        """The record with its images in its prompt. `cells` are the row's columns that hold images."""
        name = next(iter(cells), "images")
        try:
            by_column = {key: list(map(self.picture, _listed(cell))) for key, cell in cells.items()}
            prompt = self.in_prompt(record.prompt, by_column.get("images") or by_column.get(name, []))
            require(
                all(each in pictures_of(prompt) for each in by_column.get("image", ())),
                "The columns image and images differ. Keep one of the two.",
            )
        except UserError as error:
            raise BadRow(f"has an image that cannot be used. {str(error).rstrip('.')}", name) from None
        if not isinstance(record, Example):
            return replace(record, prompt=prompt)
        pictures = pictures_of(prompt)
        columns = {key: own if parse_list(cells[key]) else own[0] for key, own in by_column.items()}
        columns = {"image": pictures[0]} | record.columns | columns | {"images": pictures}
        return replace(record, prompt=prompt, columns=columns)

    def in_prompt(self, prompt: Prompt, given: list[Picture]) -> Prompt:
        """Put the `given` pictures in the places that the prompt marks, or else before its first question."""
        turns = [_with_tags_as_places(turn) if given else turn for turn in as_turns(prompt)]
        places = sum(each is None for turn in turns for each in turn.get("images", ()))
        if given and not any("images" in turn for turn in turns):
            first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), 0)
            turns[first], places = turns[first] | {"images": [None] * len(given)}, len(given)
        waiting = iter(given)
        require(
            places in (0, len(given)),
            f"The prompt marks places for {counted(places, 'image')}, and the row has {len(given)}.",
        )
        turns = [self._filled(turn, waiting) if "images" in turn else turn for turn in turns]
        require(
            places or not given or given == pictures_of(turns)[: len(given)],
            "The messages and the column hold different images. Keep one of the two.",
        )
        return with_turns(prompt, turns)

    def _filled(self, turn: Message, waiting: Any) -> Message:
        require(
            turn["role"] == "user", f"Only the user's messages may hold images, not {shown(turn['role'])}."
        )
        images = [next(waiting) if each is None else self.picture(each) for each in turn["images"]]
        return turn | {"content": turn["content"].lstrip(IMAGE_MARK), "images": images}

    def picture(self, value: Any) -> Picture:
        """From a path, bytes, base64, a URL, a PIL image, or a mapping that holds one, as datasets' `Image` does."""
        if isinstance(value, Picture):
            return value
        if isinstance(value, dict):
            return self.picture(image_in(value))
        if isinstance(value, Image.Image):
            return Picture.of(_as_bytes(value))
        if isinstance(value, bytes | bytearray):
            return Picture.of(bytes(value))
        require(
            isinstance(value, str | os.PathLike),
            f"It is {shown(value)}, which is not a path, a URL or an image.",
        )
        text = os.fspath(value).strip()
        if text.startswith("data:") or (len(text) > LONGEST_NAME and "://" not in text):
            return Picture.of(bytes_in(text))
        if text not in self._known:
            self._known[text] = Picture.of(self._source(text.removeprefix("file://")))
        return self._known[text]

    def _source(self, name: str) -> Path | bytes:
        if "://" not in name:
            return (self.folder / Path(name).expanduser()).absolute()
        url = one_line(name.partition("?")[0], 100)
        require(
            self.fetches, f"{url} is a URL. To download it, add --data.file_options '{{fetch_images: true}}'."
        )
        import fsspec

        try:
            with fsspec.open(name, "rb", expand=False) as file:
                return file.read()
        except Exception as error:  # each file system has its own errors
            raise UserError(f"{url} cannot be downloaded ({type(error).__name__}).") from error


def _listed(cell: Any) -> list[Any]:
    items = parse_list(cell)
    return [cell] if items is None else [each for each in items if not is_blank(each)]


def _with_tags_as_places(turn: Message) -> Message:
    if turn["role"] != "user" or "images" in turn:
        return turn
    content, count = _TAG.subn(IMAGE_MARK, turn["content"].replace(IMAGE_MARK, ""))
    return turn | {"content": content, "images": [None] * count} if count else turn


def _as_bytes(image: Image.Image) -> bytes:
    """Without loss. PNG lacks some modes, such as CMYK, which TIFF has."""
    file = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        upright.save(file, "PNG" if upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF")
    except (OSError, ValueError) as error:
        raise UserError(f"The image cannot be read ({first_line(error)}).") from error
    return file.getvalue()


def with_pictures(prompt: Prompt) -> Prompt:
    """A prompt as a caller in Python gives it, with any image in its messages read."""
    if isinstance(prompt, str) or not any(
        "images" in turn or isinstance(turn["content"], list) for turn in prompt
    ):
        return prompt
    try:
        return ImageReader().in_prompt(with_turns(prompt, as_messages(prompt, "prompt")), [])
    except BadRow as error:
        raise UserError(f"The prompt cannot be read: {error}.") from None
