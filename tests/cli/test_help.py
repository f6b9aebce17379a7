import subprocess
import sys

import pytest

from lit_rlhf.cli import COMMANDS, run
from tests import surface

_EVERY_HELP = """
import sys
from contextlib import suppress
from lit_rlhf.cli import run
for arguments in {}:
    with suppress(SystemExit):
        run(arguments)
sys.exit(" ".join({{"torch", "lightning", "transformers", "pyarrow", "matplotlib"}} & set(sys.modules)) or 0)
"""


def help_of(capsys, *flags):
    with pytest.raises(SystemExit) as ended:
        run(["fit", *flags])
    assert ended.value.code == 0
    return " ".join(capsys.readouterr().out.split())


def test_the_small_commands_show_their_help_without_a_slow_library():
    commands = [[name, "--help"] for name in COMMANDS if name not in surface.TRAINING_COMMANDS]
    code = _EVERY_HELP.format([*commands, ["inspect", "shipped:reflections"]])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: lit-rlhf") == len(commands)


@pytest.mark.parametrize("module", surface.MODULES)
def test_every_option_is_described(module):
    actions = surface.flags("fit", "--module", module)
    assert [
        each.dest for each in actions if each.dest.startswith(("model.", "data.")) and not each.help
    ] == []
    assert ("model.max_new_tokens" in [each.dest for each in actions]) == (module != "RewardModel")


@pytest.mark.parametrize("flags", [["--help"], ["-h"], ["--help", "all"]], ids=" ".join)
def test_the_help_follows_the_config_and_shows_choices(flags, capsys):
    text = help_of(capsys, "--config", "scst", *flags)
    assert "--model.baseline {greedy,mean,leave_one_out}" in text and "--model.clip_range" not in text
