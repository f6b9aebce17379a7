"""The options of a resumed run: those that it had, and then whatever the user has changed since."""

from typing import Any

import yaml

from lit_rlhf import __version__
from lit_rlhf.cli.training.configs import Config
from lit_rlhf.common.secrets import hidden

# These hold for one command: a run may move to other hardware, and trust is given anew.
_PER_COMMAND = (
    "trainer.strategy",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.accelerator",
    "model.trust_remote_code",
    "data.accept_changes",
)
_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time")
_GROUPS = ("model", "data", "trainer")

Options = dict[str, Any]


def flat(config: Options) -> Options:
    """{"model": {"lr": 1}} as {"model.lr": 1}. An option's own value stays whole."""
    options: Options = {}
    for key, value in config.items():
        is_group = key in _GROUPS and isinstance(value, dict)
        options |= {f"{key}.{name}": each for name, each in value.items()} if is_group else {key: value}
    return options


def _nested(options: Options) -> Options:
    config: Options = {}
    for key, value in options.items():
        group, dot, name = str(key).partition(".")
        if dot:
            config.setdefault(group, {})[name] = value
        else:
            config[key] = value
    return config


def hidden_options(config: Options) -> Options:
    """Each option by itself, so that a secret gets one name whatever else the config holds."""
    return {
        key: hidden_options(value) if key in _GROUPS and isinstance(value, dict) else _hidden(key, value)
        for key, value in config.items()
    }


def _hidden(key: str, value: Any) -> Any:
    name = str(key).rpartition(".")[2]
    return hidden({name: value})[name]


def _by_name(configs: list[Config]) -> dict[str, Config]:
    """File names outlast a move to another machine, which paths do not. A repeated one is numbered."""
    named: dict[str, Config] = {}
    for place, config in enumerate(configs):
        earlier = sum(each.path.name == config.path.name for each in configs[:place])
        named[f"{config.path.name} ({earlier + 1})" if earlier else config.path.name] = config
    return named


def remembered(configs: list[Config], stored: Options) -> str:
    """What each config said when the run last saw it, so that the next resume can tell an edit."""
    earlier = yaml.safe_load(stored.get("given", "{}"))
    given = earlier | {name: flat(each.content) for name, each in _by_name(configs).items()}
    return yaml.safe_dump({name: hidden_options(options) for name, options in given.items()})


def _edits(name: str, config: Config, stored: Options) -> Options:
    before = {} if config.run else yaml.safe_load(stored["given"]).get(name, {})
    return {
        key: value
        for key, value in flat(config.content).items()
        if key not in _PER_COMMAND and (key not in before or _hidden(key, before[key]) != _hidden(key, value))
    }


def revised(configs: list[Config], stored: Options) -> dict[str, list[str]]:
    """The options in which each of the run's shipped recipes differs in this release. They are not the user's edits."""
    seen = yaml.safe_load(stored["given"]) if stored.get("release") != __version__ else {}
    shipped = {name: each for name, each in _by_name(configs).items() if each.is_shipped and name in seen}
    return {name: keys for name, config in shipped.items() if (keys := list(_edits(name, config, stored)))}


def resumed_configs(configs: list[Config], stored: Options, ended_by: str | None) -> list[Options]:
    """The run's own options, and then those that the user's `configs` now give otherwise than they did."""
    own, kept = flat(yaml.safe_load(stored["config"])), revised(configs, stored)
    given: Options = {}
    edited: Options = {}
    for name, config in _by_name(configs).items():
        edits = {} if name in kept else _edits(name, config, stored)
        for key, value in flat(config.content).items():
            given[key] = value
            edited.pop(key, None)
            if key in _PER_COMMAND or key in edits:
                edited[key] = value
    if ended_by is not None and any(given.get(limit) not in (None, -1) for limit in _LIMITS):
        # A limit that the run has reached gives way to the config's, unless that lies behind it too.
        limit = f"trainer.{ended_by}"
        if not (isinstance(given.get(limit), int) and 0 <= given[limit] < own[limit]):
            del own[limit]
            edited |= {limit: given[limit]} if limit in given else {}
    for key, value in given.items():
        _hidden(key, value)  # the command's secrets, and not an older checkpoint's, fill the placeholders
    return [_nested({key: value for key, value in own.items() if key not in _PER_COMMAND}), _nested(edited)]


def changes(before: Options, now: Options) -> list[str]:
    """A line for each option that differs between two resolved configs."""
    old = flat(hidden_options(before))

    def shown(key: str, value: Any) -> Any:
        return "not set" if value is None or (key.startswith("trainer.max_") and value == -1) else value

    return [
        f"{key} was {shown(key, old[key])}, and is now {shown(key, value)}."
        for key, value in flat(now).items()
        if old.get(key, value) != value
    ]
