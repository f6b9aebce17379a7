"""Showing what the policy writes while it trains."""

import logging
import math
from difflib import SequenceMatcher
from typing import Annotated, Literal

from lightning import Trainer

from lit_rlhf.callbacks.base import ReportCallback, require_policy
from lit_rlhf.callbacks.cadence import Cadence
from lit_rlhf.callbacks.protocol import Steerable
from lit_rlhf.common import (
    Count,
    Positive,
    check_options,
    one_line,
)
from lit_rlhf.common.options import Within
from lit_rlhf.records import Example, Report, Sample, transcript

log = logging.getLogger("lit_rlhf")

Diff = Literal["auto", "prompt", "none"]
_INDENT = " " * 12


def word_diff(old: str, new: str) -> str:
    """`new` against `old` in git's notation, as in "a [-bad-] {+good+} film"."""
    before, after, parts = old.split(), new.split(), []
    for kind, i, j, k, m in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        lost, won = " ".join(before[i:j]), " ".join(after[k:m])
        parts += [won] if kind == "equal" else [lost and f"[-{lost}-]", won and f"{{+{won}+}}"]
    return " ".join(filter(None, parts))


class Examples(ReportCallback):
    def __init__(
        self,
        *,
        every: Count | None = None,
        every_seconds: Positive | None = None,
        prompts: Count = 1,
        diff: Diff = "auto",
        width: Annotated[int, Within(ge=2)] = 300,
    ) -> None:
        """Prints a prompt's samples from best to worst with their scores, and the greedy response.

        Args:
            every: Iterations between printings. Default: 10, unless every_seconds is set.
            every_seconds: Print whenever this long has passed.
            prompts: Prompts to show each time.
            diff: Compare each response word by word with the prompt, with nothing, or (auto) with the row's
                reference if it has one and otherwise with the prompt.
            width: Characters shown of each text.
        """
        check_options(Examples, locals(), "Examples' ")
        self.prompts, self.diff, self.width = prompts, diff, width
        self._cadence = Cadence(10 if every is None and every_seconds is None else every, every_seconds)

    def setup(self, trainer: Trainer, pl_module: Steerable, stage: str) -> None:
        if stage == "fit":
            require_policy(self, pl_module)

    def on_report(self, trainer: Trainer, module: Steerable, report: Report) -> None:
        if not report.samples or not self._cadence.due(module, report.step):
            return
        with module.phase("examples"):
            for group in range(min(self.prompts, report.samples[-1].group + 1)):
                samples = [sample for sample in report.samples if sample.group == group]
                lines = self._lines(module, samples)  # on every rank, as under FSDP all must generate
                if trainer.is_global_zero:
                    log.info("\n".join([f"\nstep {report.step} example", *lines, ""]))

    def _lines(self, module: Steerable, samples: list[Sample]) -> list[str]:
        prompt, columns = samples[0].prompt, samples[0].columns
        references = module.data.references_of(Example(prompt, columns.get("response"), columns))
        source = references[0] if references and self.diff == "auto" else transcript(prompt)
        lines = [self._line("prompt", transcript(prompt))]
        lines += [self._line("reference", reference) for reference in references[:1]]
        for sample in sorted(samples, key=lambda each: (each.greedy, math.isnan(each.reward), -each.reward)):
            scores = [f"{name} {'n/a' if x is None else f'{x:z.3f}'}" for name, x in sample.scores.items()]
            label = "missing" if math.isnan(sample.reward) else f"{sample.reward:z.3f}"
            lines += self._response("greedy" if sample.greedy else label, sample.response, source)
            lines.append(_INDENT + one_line("  ".join([f"reward {label}"] * sample.greedy + scores), 1000))
        if not any(sample.greedy for sample in samples):
            lines += self._response("greedy", module.generate([prompt], greedy=True)[0], source)
        return lines

    def _response(self, label: str, text: str, source: str) -> list[str]:
        lines = [self._line(label, text)]
        words = set(text.split())
        # With few words in common, a diff would only say both texts again.
        if self.diff != "none" and len(words & set(source.split())) > len(words) / 3:
            lines.append(_INDENT + one_line(f"diff: {word_diff(source, text)}", 2 * self.width))
        return lines

    def _line(self, label: str, text: str) -> str:
        return f"{label:>10}  {one_line(text.strip(), self.width)}"
