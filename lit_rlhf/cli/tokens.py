"""`inspect --model`: the tokens that a model would get for each row, without its weights."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lit_rlhf.cli.arguments import switch, yaml_value
from lit_rlhf.cli.model_flags import PROMPT_FLAGS
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.common import UserError, counted
from lit_rlhf.data.result import ReadResult

_ROWS_MEASURED = 2000


class Tokens(NamedTuple):
    ids: list[int]
    trained: list[bool]
    prompt_length: int
    prompt_cut: bool
    response_cut: bool


def add_token_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --model, as the options of `fit`")

    def add(name: str, **settings: Any) -> None:
        group.add_argument(f"--{name}", f"--model.{name}", dest=name, **settings)

    group.add_argument(
        "--model", "--model.pretrained", help="show this model's tokens. No weights are loaded"
    )
    add("trust_remote_code", **switch(False), help="run code that comes with it")
    add("chat_template", help="Jinja text, a file, or a model that has one")
    add("chat_template_kwargs", type=yaml_value, metavar="MAP", help="further arguments of the template")
    add("chat", **switch(None), help="put plain prompts in the chat template")
    add("system_prompt", help="opens each conversation that has none")
    add("prompt_template", help="text around {prompt}")
    add("all_turns", **switch(False), help="train on every turn of the assistant")
    add("max_prompt_tokens", type=int, help="the longest prompt")
    add("max_new_tokens", type=int, help="the longest response")
    add("max_length", type=int, help="for labels, the tokens that a reward model reads")


def token_lines(reading: ReadResult[Any], options: argparse.Namespace) -> Iterator[str]:
    from lit_rlhf.data.checking import refused

    network, records = _network(options, reading.holds_labels), reading.records

    def check(some: Any) -> None:
        responses = [each.responses if reading.holds_labels else each.response for each in some]
        network.check([each.prompt for each in some], None if None in responses else responses)

    problems = dict(refused(records, check, show=True))
    rows: dict[int, list[Tokens]] = {}
    spread = range(0, len(records), -(-len(records) // _ROWS_MEASURED))
    for index in sorted({*range(min(options.show, len(records))), *spread} - problems.keys()):
        try:
            rows[index] = _tokens(network, records[index])
        except UserError as error:
            problems[index] = str(error)
    measured = [row for index in spread for row in rows.get(index, ())]
    some = "" if len(spread) == len(records) else f", over {len(spread):,} rows spread through the file"
    yield f"\nTokens for {options.model}{some}"
    yield from _lengths("Prompt", [(row.prompt_length, row.prompt_cut) for row in measured])
    yield from _lengths(
        "Response", [(len(row.ids) - row.prompt_length, row.response_cut) for row in measured]
    )
    yield from (f"  {'Notice':<11}{notice}" for notice in network.template.notices)
    if problems:
        first = min(problems)
        yield f"  {'Refused':<11}{counted(len(problems), 'row')}. {reading.place_of(records[first])}: {problems[first]}"
    for index in (index for index in rows if index < options.show):
        for row in rows[index]:
            cut = [part for part, was in (("prompt", row.prompt_cut), ("response", row.response_cut)) if was]
            yield f"\n{reading.place_of(records[index])}: {counted(len(row.ids), 'token')}" + (
                f", of which the {sum(row.trained):,} in ⟦ ⟧ are trained" * any(row.trained)
                + f". The {' and the '.join(cut)} would be cut, to this" * bool(cut)
            )
            yield f"  {_marked(network.tokenizer, row)}"
            yield f"  ids: {' '.join(map(str, row.ids))}"


def _network(options: argparse.Namespace, scores: bool) -> Any:
    quieten()

    from lit_rlhf.models.families import load_actor
    from lit_rlhf.models.loading.pretrained import open_pretrained
    from lit_rlhf.models.loading.sources import Source, Sources
    from lit_rlhf.models.loading.templates import read_template
    from lit_rlhf.models.scorer import load_scorer

    folder, trusted = Path(options.model).expanduser(), options.trust_remote_code
    # Resolving a local model would read its weights, for their digest.
    is_plain = (folder / "config.json").is_file()
    source = Source(str(folder), "", False, trusted) if is_plain else Sources(trusted).resolve(options.model)
    pretrained = replace(open_pretrained(source), weightless=True)
    if options.chat_template is not None:
        pretrained.tokenizer.chat_template = read_template(options.chat_template)
    if scores:
        given = {"chat_template_kwargs": options.chat_template_kwargs} if options.chat_template_kwargs else {}
        scorer = load_scorer(pretrained, new_head=True, **given)
        return scorer.reading("chat" if options.chat else None, options.max_length)
    actor: Any = load_actor(pretrained, **{name: getattr(options, name) for name in PROMPT_FLAGS})
    if hasattr(actor, "targets"):
        actor.targets.all_turns = options.all_turns
    return actor


def _tokens(network: Any, record: Any) -> list[Tokens]:
    if hasattr(record, "responses"):
        opening = network.encode(record.prompt, [""])[0].ids
        return [
            Tokens(list(row.ids), [False] * len(row.ids), min(len(opening), len(row.ids)), *row[-2:])
            for row in network.encode(record.prompt, record.responses)
        ]
    prompt = network.encode(record.prompt)
    if record.response is None or prompt.words:  # a word selector's actions are no tokens
        return [Tokens(list(prompt.ids), [False] * len(prompt.ids), len(prompt.ids), prompt.truncated, False)]
    rollout = network.teacher_force([prompt], [record.response])
    read = rollout.prompts[0].ids
    trained = [False] * len(read) + rollout.loss_mask[0].tolist()
    return [
        Tokens(
            [*read, *rollout.action_lists()[0]], trained, len(read), prompt.truncated, not rollout.stopped[0]
        )
    ]


def _lengths(name: str, rows: list[tuple[int, bool]]) -> Iterator[str]:
    if any(length for length, _ in rows):
        least, median, high, most = (
            sorted(rows)[round(share * (len(rows) - 1))][0] for share in (0, 0.5, 0.95, 1)
        )
        cut = sum(was_cut for _, was_cut in rows)
        yield f"  {name:<11}{least:,} to {most:,}, median {median:,}, 95% within {high:,}; {cut:,} of {len(rows):,} cut"


def _marked(tokenizer: Any, row: Tokens) -> str:
    runs = groupby(zip(row.ids, row.trained, strict=True), key=lambda pair: pair[1])
    texts = (
        ("⟦{}⟧" if trained else "{}").format(tokenizer.decode([token for token, _ in run]))
        for trained, run in runs
    )
    return "".join(texts).replace("\n", "↵\n  ")
