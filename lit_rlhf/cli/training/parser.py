"""Lightning's parser, with its errors put in a user's words."""

import difflib
import re
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.common import UserError

_UNKNOWN = re.compile(
    r"[Uu]nrecognized arguments: --([\w.]+)"
    r"|(?:[Kk]ey|[Oo]ption) '([\w.]+)' is not (?:expected|accepted)"
    r"|Group '([\w.]+)' does not accept (?:nested key|option) '([\w.]+)'"
)
# A flag that was passed on to a callback or a logger, and what its own parser said.
_PASSED_ON = re.compile(r'Parser key "([\w.+]+)":(.*)Given value: NestedArg\(key=\'([\w.]+)\'', re.DOTALL)
# Other trainers' names that are too far from ours for a match by spelling.
_SYNONYMS = {"learning_rate": "lr", "beta": "kl_coef", "num_generations": "num_samples"}


class Parser(LightningArgumentParser):
    instantiate_classes = LightningArgumentParser.instantiate  # Lightning still calls the deprecated name

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(self._reworded(message)) from ex

    def _reworded(self, message: str) -> str:
        if passed_on := _PASSED_ON.search(message):
            option, reasons, name = passed_on.groups()
            if reason := re.search(rf'Parser key "{re.escape(name)}":\s*(.+)', reasons):
                return f"{option}.{name}: {reason[1]}"
            if f"There is no option {name}." in reasons:
                return (
                    f"There is no option {option}.{name}. A flag goes to the class named last, "
                    f"and --{option}.help CLASS lists that class's options."
                )
        if unknown := _UNKNOWN.search(message):
            name = ".".join(filter(None, unknown.groups()))
            return f"There is no option {name}. {self._advice(name)}"
        lines = message.strip().splitlines()
        return "\n".join(lines[:6] + lines[6:][-1:])

    def _advice(self, name: str) -> str:
        known, leaf = [action.dest for action in self._actions], name.rpartition(".")[2]
        same_leaf = [each for each in known if each.rpartition(".")[2] in (leaf, _SYNONYMS.get(leaf))]
        close = same_leaf or difflib.get_close_matches(name, known, 1, 0.75)
        return f"Did you mean {close[0]}?" if close else "Add --help to list them."
