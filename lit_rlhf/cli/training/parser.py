"""Lightning's parser, whose errors are ours, with a hint where one fits."""

from difflib import get_close_matches
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.common import UserError

# Other trainers' names that are too far from ours for a match by spelling.
_SYNONYMS = {
    "learning_rate": "lr",
    "beta": "kl_coef",
    "num_generations": "num_samples",
    "max_completion_length": "max_new_tokens",
    "peft_config": "lora",
    "class_path": "module",
    **dict.fromkeys(("dtype", "torch_dtype", "bf16", "fp16"), "precision"),
}


def _user_error_behind(error: BaseException | None) -> UserError | None:
    """jsonargparse buries it in a list of the types that it tried."""
    return error if error is None or isinstance(error, UserError) else _user_error_behind(error.__cause__)


class Parser(LightningArgumentParser):
    instantiate_classes = LightningArgumentParser.instantiate  # Lightning still calls the deprecated name

    def add_class_arguments(self, theclass: Any, *args: Any, **kwargs: Any) -> list[str]:
        kwargs.setdefault("skip", set(getattr(theclass, "without_options", ())))
        return super().add_class_arguments(theclass, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = message.replace("Parser key ", "").strip().splitlines()
        if cause := _user_error_behind(ex):  # a callback's or a logger's own parser has already said it
            raise _Placed(str(cause) if isinstance(cause, _Placed) else f"{lines[0]} {cause}") from ex
        if isinstance(ex, KeyError):  # it quotes the group and the key
            raise UserError(self._unknown(".".join(message.split("'")[1::2]))) from ex
        if message.startswith("unrecognized arguments: --"):
            raise UserError(self._unknown(message.partition("--")[2].split()[0].partition("=")[0]))
        raise UserError("\n".join(lines[:6] + lines[6:][-1:])) from ex

    def _unknown(self, name: str) -> str:
        """The group counts for nothing in the match, or any two short names under `model.` would seem alike."""
        group, _, leaf = name.rpartition(".")
        known = sorted(
            (action.dest for action in self._actions), key=lambda each: each.startswith(f"{group}.")
        )
        by_leaf = {each.rpartition(".")[2]: each for each in known}
        if close := get_close_matches(_SYNONYMS.get(leaf, leaf), by_leaf, 1, 0.8):
            return f"There is no option {name}. Did you mean {by_leaf[close[0]]}?"
        advice = "Add --help to list them." if "module" in known else "A flag goes to the class named last."
        return f"There is no option {name}. {advice}"


class _Placed(UserError):
    """An inner parser's error that already names the option that it came under."""
