"""Reading a judge's grade from a chat completion, or the cause why it holds none."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from lit_rlhf.common import one_line
from lit_rlhf.common.http import ServerError, error_details
from lit_rlhf.records.reasoning import parts_of

Cause = Literal["filtered", "refused", "cut_off", "unreadable", "rejected", "unavailable"]
CAUSES: tuple[Cause, ...] = get_args(Cause)


class Ungraded(NamedTuple):
    cause: Cause
    message: str


_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_GRADE = re.compile(rf"({_NUMBER})(?: ?(?:/|out of) ?({_NUMBER}))?")
_LABEL = r"score[\"'*]* ?[:=][\s\"'*]*"
# Words may follow a grade, but not the rest of a range or of a decimal, as in 7-8 or 0,8.
_WHOLE_GRADE = rf"(?P<grade>(?>{_GRADE.pattern}))(?![\w%/]|[.,]\d| ?(?:[-–]|to|or|out of) ?\d)"
_LABELLED = re.compile(rf"(?:(?:final|overall|total) )?{_LABEL}{_WHOLE_GRADE}[\"'*. ]*$", re.IGNORECASE)
_OPENING = re.compile(rf"[*# ]*{_LABEL}{_WHOLE_GRADE}", re.IGNORECASE)
_OVERALL = re.compile(
    rf"^[-*# ]*(?:final|overall|total) {_LABEL}{_WHOLE_GRADE}", re.IGNORECASE | re.MULTILINE
)
# A label such as "Grammar score:" names one aspect.
_ASPECT = re.compile(
    r"(?:^|[\n.,;!?|(])[-*#\d) ]*(?!(?:my|the|so|a)\b)[a-z][\w-]*(?: [\w-]+){0,2}[ _]$", re.IGNORECASE
)
_FENCE = re.compile(r"^```(?:json)?\s*$|^```json|```$", re.MULTILINE)


def first_choice(reply: bytes) -> dict[str, Any]:
    """Return a completion's choice. OpenRouter reports a provider's failure in a reply whose status is 200."""
    choice: dict[str, Any] = {}
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        choice = dict(json.loads(reply)["choices"][0])
    error = error_details(reply) or error_details(json.dumps(choice).encode())
    if choice and not error and choice.get("finish_reason") != "error":
        return choice
    status = error["code"] if isinstance(error.get("code"), int) else 502
    message = one_line(str(error.get("message") or reply[:300].decode(errors="replace")), 300)
    raise ServerError(
        f"The judge's server answered 200, but with no completion: {message}", status, None, error
    )


def is_filtered(error: ServerError) -> bool:
    """Whether a content filter has blocked the request, as Azure, OpenAI and OpenRouter report it."""
    is_flagged = isinstance(metadata := error.details.get("metadata"), dict) and "flagged_input" in metadata
    return is_flagged or error.details.get("code") in (
        "content_filter",
        "content_policy_violation",
        "invalid_prompt",
    )


def grade_in(choice: dict[str, Any], scale: float, response: str) -> float | Ungraded:
    """Return the grade of `response` as a share of `scale`."""
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    content = message.get("content")
    chunks = [each for each in content if isinstance(each, dict)] if isinstance(content, list) else []
    if choice.get("finish_reason") == "content_filter":
        return Ungraded("filtered", "A content filter blocked the judge's reply.")
    if refusal := next((each["refusal"] for each in (message, *chunks) if each.get("refusal")), None):
        return Ungraded("refused", f"The judge refused: {one_line(str(refusal), 200)}")
    if choice.get("finish_reason") == "length":  # a score in it may be a quotation, or lack its last digit
        return Ungraded("cut_off", "The judge ran out of tokens. Raise max_completion_tokens in `request`.")
    if not isinstance(content, str):
        content = "".join(str(each.get("text", "")) for each in chunks if each.get("type") == "text")
    share = _share(_verdict(content, response), scale)
    if share is None:
        return Ungraded(
            "unreadable", f"The reply ends in no grade from 0 to {scale:g}: {one_line(content[-200:], 200)}"
        )
    return share


def _verdict(reply: str, response: str) -> Any:
    """Return the judge's own score. One that stands in the middle of its text may be a quotation, and is ignored."""
    # JSON is tried first, as its reason may quote `<think>`.
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(reply, strict=False)["score"]
    text = _FENCE.sub("", parts_of(reply).answer).strip()
    if _GRADE.fullmatch(bare := text.removesuffix(".").strip("*")):
        return bare
    start, score = _verdict_at_end(text)
    before, ending = text[:start], text[start:].strip("\"'*. ")
    stands_alone = re.search(r"(?:^|\n|[.!?] )[*# ]*$", before)
    is_plain_label = ending.lower().startswith("score")
    is_aspect = is_plain_label and _ASPECT.search(before[-80:])
    if score is not None and not is_aspect and (stands_alone or ending not in response):
        return (_overall(text, response) or score) if is_plain_label else score
    # Some judges explain their grade after giving it.
    if opening := _OPENING.match(text):
        return _overall(text, response) or opening["grade"]
    start, score = _verdict_at_end(first := text.partition("\n")[0].strip())
    return score if first.startswith("{") and not start else _overall(text, response)


def _overall(text: str, response: str) -> str | None:
    """Return the last "Overall score: 3" that begins a line. It outranks the scores of single aspects."""
    own = [
        each for each in _OVERALL.finditer(text) if not each.start() or each[0].strip("-*# ") not in response
    ]
    return own[-1]["grade"] if own else None


def _verdict_at_end(text: str) -> tuple[int, Any]:
    """Return where the JSON object or the "Score: 7" that ends the text begins, and its score."""
    for brace in re.finditer(r"\{", text) if text.endswith("}") else ():
        with suppress(ValueError, LookupError, RecursionError):
            return brace.start(), json.loads(text[brace.start() :], strict=False)["score"]
    labelled = _LABELLED.search(text)
    return (labelled.start(), labelled["grade"]) if labelled else (0, None)


def _share(score: Any, scale: float) -> float | None:
    """A grade such as `4/5` names its own scale."""
    if not (grade := _GRADE.fullmatch(str(score).strip())):
        return None
    value, best = float(grade[1]), float(grade[2] or scale)
    return value / best if 0 <= value <= best and 0 < best < float("inf") else None
