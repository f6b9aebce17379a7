"""The help is written without the parser, so these hold the two together."""

import argparse
import ast
import re
import subprocess
import sys

import pytest

import lit_rlhf
from lit_rlhf.cli import COMMANDS, run
from lit_rlhf.cli.training.help import option_groups
from lit_rlhf.cli.training.lightning import TrainingCLI
from lit_rlhf.cli.training.options import MODULES
from lit_rlhf.cli.training.plan import make_plan

_EVERY_HELP = """
import sys
from contextlib import suppress
from lit_rlhf.cli import run
for arguments in {}:
    with suppress(SystemExit):
        run(arguments)
sys.exit(" ".join({{"torch", "lightning", "transformers", "pyarrow", "matplotlib"}} & set(sys.modules)) or 0)
"""


def test_no_help_imports_a_slow_library():
    commands = [[name, "--help"] for name in COMMANDS] + [["fit", "--config", "reward", "-h"]]
    code = _EVERY_HELP.format([*commands, ["inspect", "shipped:reflections"]])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: lit-rlhf") == len(commands)


@pytest.mark.parametrize("module", MODULES)
def test_the_help_has_the_parsers_options_defaults_and_descriptions(module, capsys):
    arguments = ["fit", "--module", module, "--model.pretrained", "none", "--data.path", "none"]
    actions = {
        flag: action
        for action in TrainingCLI(make_plan(arguments)).parser._actions
        for flag in action.option_strings
        if flag.startswith("-") and action.help != argparse.SUPPRESS
    }
    run([*arguments, "--help"])
    headings = " ".join(re.findall(r"^  (-.*)", capsys.readouterr().out, re.MULTILINE))

    def plain(flags):
        """Without the parser's other spellings of an option."""
        return {flag for flag in flags if not flag.endswith(("+", ".help", ":keep", ":discard"))}

    assert plain(re.findall(r"-[-\w.+]+", headings)) == plain(actions)
    assert MODULES[module] == getattr(lit_rlhf, module).data_module
    for prefix, options in option_groups(module).items():
        for option in options:
            action = actions[f"--{prefix}{option.name}"]
            assert option.default is None or ast.literal_eval(option.default) == action.default, option
            if prefix in ("model.", "data."):
                assert option.description and option.description in " ".join(action.help.split()), option


def test_the_help_follows_the_config_and_shows_choices(capsys):
    run(["fit", "--config", "scst", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--model.baseline" in text and "'leave_one_out']" in text and "--model.clip_range" not in text


def test_help_all_is_the_parsers_own(capsys):
    with pytest.raises(SystemExit) as ended:
        run(["fit", "--help", "all"])
    assert ended.value.code == 0 and "known subclasses" in " ".join(capsys.readouterr().out.split())
