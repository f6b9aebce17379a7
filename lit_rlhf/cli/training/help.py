"""`--help` of `fit`, `validate` and `test`, written from the same signatures as the parser, without torch."""

import re
import shutil
import textwrap
from dataclasses import replace

from lit_rlhf.cli.training.configs import shipped_names
from lit_rlhf.cli.training.options import (
    DEFAULT_SEED,
    MODULES,
    SET_BY_THE_PLAN,
    TRAINER_DEFAULTS,
    run_options,
)
from lit_rlhf.cli.training.signatures import Argument, arguments_of

_YAML_WORDS = {"None": "null", "True": "true", "False": "false"}
_NOTES = {
    "--config FILE, -c FILE": "A YAML file, or one of: {shipped}. A later config overrides an earlier one, and "
    "a flag overrides both.",
    "--model FILE, --data FILE, --trainer FILE": "A YAML file with the options of one group.",
    "--print_config": "Print every option as the configs and flags set it, and exit.",
    "--trainer.callbacks+ CLASS": "With +, an option that takes a list gets one more item.",
    "--trainer.callbacks.help CLASS": "List a class's own options. Any option that takes a class has this.",
    "--help, -h": "Show this. `--help all` takes longer, and also names the classes that each option accepts.",
}


def option_groups(module: str) -> dict[str, list[Argument]]:
    """By the prefix of their flags."""
    seed = Argument("seed_everything", "int | bool", str(DEFAULT_SEED), "The seed. true draws one at random.")
    own = [
        Argument(name, getattr(kind, "__name__", str(kind)), repr(default), description)
        for name, (kind, default, description) in run_options(module).items()
    ]
    saving = arguments_of("lit_rlhf.callbacks.RunFolder")
    return {
        "": [seed, *own, *(each for each in saving if each.name not in SET_BY_THE_PLAN)],
        "model.": [each for each in arguments_of(f"lit_rlhf.{module}") if each.name != "val_every"],
        "data.": arguments_of(f"lit_rlhf.{MODULES[module]}"),
        "trainer.": [
            replace(each, default=repr(TRAINER_DEFAULTS[each.name]))
            if each.name in TRAINER_DEFAULTS
            else each
            for each in arguments_of("lightning.pytorch.trainer.trainer.Trainer")
        ],
    }


def help_text(command: str, module: str) -> str:
    titles = {"": "The run", "model.": module, "data.": MODULES[module], "trainer.": "Lightning's Trainer"}
    lines = [f"usage: lit-rlhf {command} --config FILE [--OPTION VALUE ...]", "", f"Options of {module}.", ""]
    lines += [_entry(flag, note.format(shipped=shipped_names())) for flag, note in _NOTES.items()]
    for prefix, arguments in option_groups(module).items():
        lines += ["", f"{titles[prefix]}:"]
        lines += [_entry(f"--{prefix}{each.name}", _description(each)) for each in arguments]
    return "\n".join(lines)


def _description(argument: Argument) -> str:
    facts = "required" if argument.default is None else f"default: {argument.default}"
    facts = re.sub(r"\w+", lambda word: _YAML_WORDS.get(word[0], word[0]), f"type: {argument.kind}, {facts}")
    # Lightning's descriptions end in its own defaults, some of which we change.
    description = re.sub(r" ?Default: ``[^`]*``\.?$", "", argument.description).replace("``", "")
    return f"{description} ({facts})".strip()


def _entry(flag: str, description: str) -> str:
    width = min(max(shutil.get_terminal_size().columns, 40), 110)
    body = textwrap.fill(description, width - 6, break_on_hyphens=False)
    return f"  {flag}\n{textwrap.indent(body, ' ' * 6)}"
