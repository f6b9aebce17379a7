"""A reward that checks a final answer, through math-verify."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rlhf.common import Positive, require
from lit_rlhf.records import Prompt
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.references import texts_in

_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d{0,2}(,\d{3}){1,9}|[1-9]\d{0,30})", re.ASCII)
_MARKED_LINE = re.compile(r"####[ \t]*([^\n#]+)")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3}")
_LAST_CHARACTERS = 2000  # of a response with no marked answer


@dataclass
class MathAnswer(BuiltIn, key="math_answer"):
    """1 if the response's final answer equals the column's, as mathematics, and otherwise 0.

    It takes the last boxed answer or `####`, or else a bare answer, or else the last one in the text. math-verify runs
    in a process of its own, so that `9^9^9^9` cannot hang the run.

    Args:
        column: Holds the right answer: bare, in `\\boxed{}`, or after `####`. A list holds several that are right.
        seconds: A response that takes longer to check scores 0.
    """

    column: str = "answer"
    seconds: Positive = 3.0

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list[Any]) -> list[float | None]:
        scores: list[float | None] = []
        for response, cell in zip(responses, columns[0], strict=True):
            answers = texts_in(cell) if isinstance(cell, list | tuple) else [str(cell)] * bool(texts_in(cell))
            verdicts = [self._equal(final_answer(answer), final_answer(response)) for answer in answers]
            scores.append(None if all(each is None for each in verdicts) else float(any(verdicts)))
        return scores

    def _equal(self, right: str, given: str) -> bool | None:
        """None if the right answer cannot be read."""
        numbers = [
            _WHOLE_NUMBER.fullmatch(each.removeprefix("\\boxed{").removesuffix("}"))
            for each in (right, given)
        ]
        if numbers[0] and numbers[1]:  # the usual case, which needs no algebra
            return int(numbers[0][0].replace(",", "")) == int(numbers[1][0].replace(",", ""))
        return _checker.ask(right, given, self.seconds)


def final_answer(text: str) -> str:
    """The last marked answer, or a bare one, in a box. Of any other text, its end, for math-verify to search."""
    text = text.rpartition("</think>")[2].strip()
    marked = [
        (line.start(), line[1].strip())
        for line in _MARKED_LINE.finditer(text)
        if line.end() == len(text) or not _WORD.search(line[1])  # or it is a heading in Markdown
    ][-1:]
    if (start := text.rfind("\\boxed{")) >= 0:
        marked.append((start, _in_braces(text, start + len("\\boxed{"))))
    answer = max(marked)[1] if marked else text
    if (marked and max(marked)[0] == start) or not (_WORD.search(answer) or "\n" in answer):
        return f"\\boxed{{{answer.removesuffix('.').strip('$ ')}}}"
    return answer[-_LAST_CHARACTERS:]


def _in_braces(text: str, start: int) -> str:
    """Nothing, if they never close: the response was cut off in its answer."""
    depth = 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        if (depth := depth + (1 if brace[0] == "{" else -1)) == 0:
            return text[start : brace.start()]
    return ""


class _Checker:
    """math-verify in a process of its own. `9^9^9^9` takes all time and memory, and only ending a process stops it."""

    def __init__(self) -> None:
        self.process: Any = None

    def ask(self, right: str, given: str, seconds: float) -> bool | None:
        verdict = ""
        try:
            if self.process is None or self.process.poll() is not None:
                self._start()
            print(json.dumps([right, given, seconds]), file=self.process.stdin, flush=True)
            verdict = self.process.stdout.readline()
        finally:
            if not verdict:  # it has ended itself, or we were interrupted and its answer would come late
                self._stop()
        return json.loads(verdict or "false")

    def _start(self) -> None:
        self._stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_process.py"))]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, a Ctrl-C that is meant for the run cannot turn a score into 0.
        self.process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        greeting = self.process.stdout.readline().strip()
        require(greeting == "ready", f"math-verify did not start: {greeting or 'it ended at once'}.")

    def _stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.communicate()


_checker = _Checker()
