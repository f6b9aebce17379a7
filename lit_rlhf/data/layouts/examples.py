"""Prompts and demonstrations, from a file of their own or from a file of labels."""

import re

from lit_rlhf.data.layouts.columns import Paths
from lit_rlhf.data.layouts.file_info import FileInfo, Layout
from lit_rlhf.data.layouts.judgements import winner
from lit_rlhf.data.layouts.paths import Path, column_of, find, is_nested
from lit_rlhf.data.layouts.responses import without_response
from lit_rlhf.data.messages import as_dialogue, as_messages, as_response
from lit_rlhf.data.rows import BadRow, Row, Skip
from lit_rlhf.data.values import as_text, is_blank
from lit_rlhf.records import Example, Message, Prompt, column_key
from lit_rlhf.records.conversations import as_turns, reply_of

_DECIMAL_NUMBER = re.compile(r"[+-]?\d+,\d+")
# It does not match an IP address.
_GROUPED_NUMBER = re.compile(r"[+-]?(\d+,\d+|[1-9]\d{0,2}([.\xa0\u202f]\d{3}){1,2}(,\d+)?)")


class ExampleReader:
    """Reads rows as examples. Whenever there is a response, the rewards also get it as `response`."""

    def __init__(self, file: FileInfo, need_response: bool) -> None:
        self.file = file
        self.need_response = need_response
        self.response_path = file.response_paths[0] if file.response_paths else None
        # The prompt's own columns are left out of the others. One that only contains the prompt stays.
        self.prompt_columns = {
            column_of(file.names, path)
            for path in file.prompt_paths
            if not is_nested(path) or column_key(path) in file.names
        }
        self.is_csv = file.table.cells_are_text
        self.reads_messages = need_response and file.has("messages") and "messages" not in self.prompt_columns
        # The prompt's column, if a row needs nothing more than to have it taken out.
        column = file.prompt_paths[0] if len(file.prompt_paths) == 1 else None
        needs_more = need_response or file.response_paths or file.columns.keep or file.table.rewrites_decimals
        needs_more = needs_more or file.has("reward_model")
        is_plain = column in self.prompt_columns and (column == "prompt" or not file.has("prompt"))
        self.plain_column = str(column) if is_plain and not needs_more else ""

    @property
    def paths(self) -> Paths:
        """Where it finds the prompt and the response."""
        return (*self.file.prompt_paths, *self.file.response_paths, *["messages"] * self.reads_messages)

    def read(self, row: Row) -> Example:
        # The largest files hold plain prompts, and a million of those should not wait on the cases below.
        text = row.get(self.plain_column) if self.plain_column else None
        if type(text) is str and text[:1].isalnum() and not (self.is_csv and None in row.values()):
            columns = row.copy() if len(row) > 1 else {}
            columns.pop(self.plain_column, None)
            return Example(as_text(text, self.plain_column), None, columns)
        prompt, response = self.file.prompt(row), None
        if self.response_path is not None:
            response = self._response(row, self.response_path)
            if (dialogue := as_dialogue(find(row, self.response_path))) and response is not None:
                prompt, response = _split_dialogue(prompt, dialogue)
            prompt = without_response(self.file, prompt, () if response is None else (response,))
        elif isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            if self.need_response or not self.file.takes_prefills:
                prompt, response = prompt[:-1], reply_of(prompt[-1:])
        elif self.reads_messages and isinstance(turns := row.get("messages"), list) and len(turns) > 1:
            # Some chat sets have the first question as `prompt`, and the whole dialogue as `messages`.
            prompt, response = as_messages(turns, "messages")[:-1], as_response(turns, "messages")
        if self.need_response and response is None:
            problem = "does not end in the assistant's turn" if self.response_path is None else "is missing"
            raise BadRow(problem, self.response_path)
        return self._example(row, prompt, response)

    def from_labels(self, labels: Layout, row: Row) -> Example:
        """The row's prompt, with its best response if it has one."""
        try:
            label = labels.read(row)
            if isinstance(label, list):  # verdicts on pairs need not agree on a best response
                raise Skip("no best response", label[0].prompt)
            return self._example(row, label.prompt, winner(label))
        except Skip as skip:
            if self.need_response or skip.prompt is None:
                raise
            return self._example(row, without_response(self.file, skip.prompt, ()), None)
        except BadRow:
            if self.need_response or not self.file.prompt_paths:
                raise
            # It is not yet labelled, but it is a valid prompt.
            return self._example(row, without_response(self.file, self.file.prompt(row), ()), None)

    def _response(self, row: Row, path: Path) -> str | None:
        value = find(row, path)
        if is_blank(value) and not isinstance(value, str):
            return None
        try:
            return as_response(value, path)
        except BadRow:
            if self.need_response or self.file.columns.response:
                raise
            return None  # such as a list of references under `output`, which the rewards still get

    def _example(self, row: Row, prompt: Prompt, response: str | None) -> Example:
        if is_blank(prompt):
            paths = self.file.prompt_paths
            raise BadRow("is empty", paths[0]) if paths else BadRow("has two sides that share no prompt")
        columns = {name: cell for name, cell in row.items() if name not in self.prompt_columns}
        if self.is_csv:
            self._tidy_cells(columns)
        if "prompt" in columns:
            columns["original_prompt"] = columns.pop("prompt")
        if response is not None:
            if self.response_path != "response" and columns.get("response", response) != response:
                columns["original_response"] = columns["response"]
            columns["response"] = str(response)
        if isinstance(verl := columns.get("reward_model"), dict) and "ground_truth" in verl:
            # These are verl's own name for it, and that of the built-in rewards.
            for name in ("ground_truth", "answer"):
                columns.setdefault(name, verl["ground_truth"])
        for name, path in self.file.columns.keep.items():
            columns[name] = find(row, path)
        return Example(prompt, response, columns)

    def _tidy_cells(self, columns: Row) -> None:
        """A reward that calls float() on a column should not need to know where the file was saved."""
        table = self.file.table
        number = _GROUPED_NUMBER if table.rewrites_thousands else _DECIMAL_NUMBER
        for name, cell in columns.items():
            if cell is None:
                columns[name] = ""
            elif table.rewrites_decimals and name != self.response_path and number.fullmatch(str(cell)):
                columns[name] = re.sub(r"[.\s]", "", cell).replace(",", ".")


def _split_dialogue(prompt: Prompt, dialogue: list[Message]) -> tuple[Prompt, str]:
    """For a response column that holds the whole dialogue, which then has the last word on the prompt."""
    if (
        dialogue[:-1][: len(turns := as_turns(prompt))] == turns
        and dialogue[len(turns)]["role"] == "assistant"
    ):
        return prompt, reply_of(dialogue[len(turns) :])
    return dialogue[:-1], reply_of(dialogue[-1:])
