"""Each model family's tool calls and reasoning, with no option set."""

import json
import random
from contextlib import suppress
from functools import cache

import pytest

from lit_rlhf.environments.arguments import Untyped, typed_arguments
from lit_rlhf.environments.call_formats import FORMATS, gemma, glm, llama, mistral, qwen_xml, tagged_json
from lit_rlhf.records.reasoning import parts_of
from lit_rlhf.records.requests import Completion, Request
from tests.environments.families import ARGUMENTS, FAMILIES
from tests.environments.games import play
from tests.models.templates import CALL, TIDE, TIDES, actor_for, marked


@cache
def actor_of(family):
    return FAMILIES[family].actor()


def ids_of(actor, text):
    return actor.tokenizer.encode(text, add_special_tokens=False)


def episode(actor, *turns):
    """Return the rollout, and the arguments that the tool got."""
    got = []

    def plan(code: str, note: str, days: int, rate: float, paid: bool, stops: list[str], extra: dict) -> str:
        """Plan a trip.

        Args:
            code: Its code.
            note: A note.
            days: How long.
            rate: A rate.
            paid: Whether it is paid.
            stops: Where.
            extra: The rest.
        """
        got.append([code, note, days, rate, paid, stops, extra])
        return "ok"

    return play(actor, turns, tools=plan), got


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_as_the_model_writes_it_runs_the_tool_with_its_types(name):
    family, actor = FAMILIES[name], actor_of(name)
    for turn in family.turns:
        ids = ids_of(actor, turn)
        assert [actor.has_ended(ids[:length]) for length in range(1, len(ids) + 1)].index(True) == len(
            ids
        ) - 1
        rollout, got = episode(actor, ids, family.answer)
        # JSON tells 1 from true, and 3 from 3.0.
        assert json.dumps(got) == json.dumps([list(ARGUMENTS.values())]), turn
        assert actor.tokenizer.decode(rollout.actions[~rollout.loss_mask]) == family.reply
        (text,) = rollout.texts
        assert parts_of(text).answer == "Done." and text.ending == "answer"
        assert "plan" not in text.messages[0]["content"] and "<|" not in text.messages[0]["content"]


def test_a_call_that_ends_in_another_token_still_gets_the_token_that_opens_its_result():
    actor = actor_of("glm")
    rollout, _ = episode(
        actor, ids_of(actor, FAMILIES["glm"].turns[0].replace("<|observation|>", "</s>")), "."
    )
    assert actor.tokenizer.decode(rollout.actions[~rollout.loss_mask]) == "<|observation|>ok<|assistant|>"


def test_a_call_stops_at_the_token_that_closes_it_before_a_result():
    closer = "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
    actor = actor_for(
        FAMILIES["qwen json"].template.replace("<|im_end|>\n", closer), ["<|im_start|>", "<|im_end|>"]
    )
    assert actor.tokenizer.convert_ids_to_tokens(actor.end_tokens) == ["</s>", "<|im_end|>"]


def test_calls_train_on_a_template_that_only_asks_for_them():
    text = marked(actor_of("smollm3"), {"messages": [TIDES, CALL], "tools": [TIDE]})
    assert '⟦<tool_call>\n{"name": "tide", "arguments": {"port": "Leith"}}\n</tool_call><|im_end|>⟧' in text


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (
            tagged_json,
            '<tool_call>{"name": "f", "arguments": {"x": "1"}}</tool_call><tool_call>{"name": "g"}',
        ),
        (qwen_xml, "<function=f><parameter=x>1</parameter></function><tool_call><function=g></function>"),
        (glm, "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call><tool_call>g</tool_call>"),
        (mistral, '[TOOL_CALLS]f[ARGS]{"x": "1"}[TOOL_CALLS]g[ARGS]{}'),
        (
            mistral,
            '[TOOL_CALLS][{"name": "f", "arguments": "{\\"x\\": \\"1\\"}"}, {"name": "g", "arguments": {}}]',
        ),
        (gemma, '<|tool_call>call:f{x:<|"|>1<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>'),
        (
            gemma,
            "<start_function_call>call:f{x:<escape>1<escape>}<end_function_call><start_function_call>call:g{}",
        ),
        (llama, '{"name": "f", "parameters": {"x": "1"}}; {"name": "g", "parameters": {}}'),
        (llama, '[f(x="1"), g()]'),
    ],
)
def test_several_calls_in_a_turn(read, text):
    assert [(call.name, call.arguments) for call in read(text)] == [("f", {"x": "1"}), ("g", {})]


def test_an_answer_is_no_call_and_a_broken_call_is_an_error():
    for answer in ("It is 4.", '{"name": "Ada", "age": 36}', "[1, 2]", "f(x=1) is 2", "[sin(x)]", ""):
        assert not any(list(read(answer)) for read in FORMATS)
    for read, text in [
        (qwen_xml, "<tool_call><function=f><parameter=x>1</function>"),
        (qwen_xml, '<tool_call>{"name": "f"}</tool_call>'),
        (glm, "<tool_call>f<arg_key>x</arg_key>1</tool_call>"),
        (mistral, '[TOOL_CALLS]f[ARGS]{"x": '),
        (gemma, '<|tool_call>call:f{x:<|"|>1}'),
        (llama, '{"name": "f", "parameters": {'),
        (llama, "<|python_tag|>f(x=open('file'))"),
    ]:
        with pytest.raises(ValueError):
            list(read(text))


def test_random_strings_survive_each_format_and_damage_raises_only_value_errors():
    rng = random.Random(0)
    for _ in range(200):
        value = "".join(
            rng.choices(["a", "7", " ", "\n", '"', "\\", "{", "}", ":", ",", "<b>", "None", "é"], k=6)
        )
        for read, text in [
            (tagged_json, "<tool_call>" + json.dumps({"name": "f", "arguments": {"x": value}})),
            (qwen_xml, f"<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>"),
            (glm, f"<tool_call>f<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>"),
            (gemma, f'<|tool_call>call:f{{x:<|"|>{value}<|"|>}}<tool_call|>'),
            (llama, f"[f(x={value!r})]"),
        ]:
            assert [call.arguments for call in read(text)] == [{"x": value}], text
            cut = rng.randrange(len(text))
            with suppress(ValueError):
                list(read(text[:cut] + text[cut + rng.randint(1, 9) :]))


@pytest.mark.parametrize(
    ("parameter", "given", "expected"),
    [
        ({"type": "string"}, Untyped("12"), "12"),
        ({"type": "string"}, Untyped('"a"'), '"a"'),
        ({"type": "string"}, Untyped("null"), "null"),
        ({"type": "string", "nullable": True}, Untyped("None"), None),
        ({"type": "string", "nullable": True}, "null", "null"),
        ({"type": "integer"}, Untyped("3.0"), 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "2", 2),
        ({"type": "boolean"}, "false", False),
        ({"type": ["integer", "string"]}, "2", "2"),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, Untyped("[1]"), [1]),
        ({}, Untyped("1.5"), 1.5),
        ({}, "1.5", "1.5"),
        (True, Untyped("1.5"), 1.5),
        ({"type": None, "anyOf": [{"type": "integer"}, False]}, "2", 2),
    ],
)
def test_an_argument_gets_its_parameters_type(parameter, given, expected):
    found = typed_arguments({"x": given}, {"function": {"parameters": {"properties": {"x": parameter}}}})["x"]
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize("parameters", [None, {"properties": None}])
def test_a_tool_may_declare_no_parameters(parameters):
    assert typed_arguments({"x": "2"}, {"function": {"parameters": parameters}}) == {"x": "2"}


_ANALYSIS = "<|channel|>analysis<|message|>Maybe 41"


@pytest.mark.parametrize(
    ("family", "written", "text", "answer"),
    [
        (
            "gpt-oss",
            f"{_ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
            "42",
            "42",
        ),
        ("gpt-oss", _ANALYSIS, "", ""),
        ("gpt-oss", f"{_ANALYSIS}<|end|><|start|>assistant<|channel|>fin", "", ""),
        ("gemma", "<|channel>thought\nMaybe 41<channel|>42<turn|>", "42", "42"),
        ("gemma", "<|channel>thought\nMaybe 41", "", ""),
        ("qwen json", "<think>Maybe 41</think>\n42<|im_end|>", "<think>Maybe 41</think>\n42", "42"),
        ("qwen xml", "Maybe 41</think>42<|im_end|>", "Maybe 41</think>42", "42"),  # the prompt has opened it
        ("qwen xml", "Maybe 41", "Maybe 41", ""),
        ("magistral", "[THINK]Maybe 41[/THINK]42</s>", "42", "42"),
    ],
)
def test_a_single_turns_answer_is_apart_from_its_reasoning(family, written, text, answer):
    actor = actor_of(family) if family in FAMILIES else actor_for("plain", ["[THINK]", "[/THINK]"])
    prompt = actor.encode("Go.")
    (found,) = actor.rollout_of(
        [prompt], [Completion(Request(0, prompt.ids, 0, 99), ids_of(actor, written))]
    ).texts
    assert found == text and parts_of(found) == ("Maybe 41", answer)


def test_the_parts_of_plain_text():
    assert parts_of(" 42 ") == ("", " 42 ")
    assert parts_of("<think>a</think>4<think>b</think>2") == ("a\nb", "42")
    assert parts_of("a</think> 42 <think>or 41") == ("a\nor 41", "42")
