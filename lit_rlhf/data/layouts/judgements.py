"""Make each kind of label, refusing a broken one and skipping one that states no preference."""

from collections.abc import Sequence

from lit_rlhf.data.rows import BadRow, Skip
from lit_rlhf.records import Label, Prompt

TIE = "tie"


def best_of(prompt: Prompt, responses: Sequence[str], best: int | None, field: object) -> Label:
    """`best` counts from 0, and None is a tie."""
    _require_several(responses)
    if best is None:
        raise Skip(TIE, prompt)
    if not 0 <= best < len(responses):
        raise BadRow(
            f"is {best}, but the responses are numbered 0 to {len(responses) - 1}. "
            "If the file counts from 1, say so with count_from: 1 in --data.columns",
            field,
        )
    _require_different(prompt, responses)
    return Label(prompt, tuple(responses), best=best)


def ranking(prompt: Prompt, responses: Sequence[str], ranks: Sequence[float], field: object) -> Label:
    """A lower rank is better. Ranks are renumbered 0, 1, 2, ..., which keeps their order and their ties."""
    _require_several(responses)
    if len(ranks) != len(responses):
        raise BadRow(f"has {len(ranks)} values for {len(responses)} responses", field)
    places = {rank: place for place, rank in enumerate(sorted(set(ranks)))}
    if len(places) == 1:
        raise Skip(TIE, prompt)
    _require_different(prompt, responses)
    return Label(prompt, tuple(responses), ranks=tuple(places[rank] for rank in ranks))


def comparison(prompt: Prompt, responses: Sequence[str], difference: float, field: object) -> Label:
    """A difference of 0 is kept: it is a measurement, unlike a tie in a choice."""
    if len(responses) != 2:
        raise BadRow(f"compares two responses, but the row has {len(responses)}", field)
    _require_different(prompt, responses)
    return Label(prompt, tuple(responses), difference=difference)


def winner(label: Label) -> str:
    """The response to imitate when a file of labels serves as demonstrations."""
    if label.ranks is not None:
        return label.responses[label.ranks.index(0)]
    if label.difference == 0:
        raise Skip(TIE, label.prompt)
    return label.responses[label.best or int((label.difference or 0) > 0)]


def _require_several(responses: Sequence[str]) -> None:
    if len(responses) < 2:
        raise BadRow(f"must hold at least two responses, but holds {len(responses)}", "responses")


def _require_different(prompt: Prompt, responses: Sequence[str]) -> None:
    if len(set(map(repr, responses))) == 1:
        raise Skip("identical responses", prompt)
