"""One episode, from the environment's `reset` to its reward. `scheduling.py` runs many of them side by side."""

import inspect
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lit_rlhf.common import UserError, one_line
from lit_rlhf.common.secrets import scrubbed
from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.environments.scheduling import Call, Outcome, Script
from lit_rlhf.environments.toolbox import Toolbox
from lit_rlhf.environments.turns import Turns
from lit_rlhf.records import Message, Prompt
from lit_rlhf.records.conversations import Transcript, as_turns, conversation, template_kwargs, with_turns
from lit_rlhf.records.requests import Request, Written
from lit_rlhf.records.rollout import TokenizedPrompt
from lit_rlhf.rewards import attempts
from lit_rlhf.rewards.calling import blame, taken_by
from lit_rlhf.rewards.watchdog import TimedOut
from lit_rlhf.run.signals import Interrupted, stop_request

log = logging.getLogger("lit_rlhf")

UNKNOWN = "unknown"  # stands for a tool that does not exist, as its name is the model's own text


@dataclass(frozen=True)
class Rules:
    toolbox: Toolbox
    turns: Turns
    max_turns: int | None
    tool_timeout: float | None
    max_result_tokens: int

    def opening(self, prompt: Prompt, more: str = "") -> Prompt:
        """With the tools, and with what `reset` has to add. It is a conversation if the model has a chat template."""
        if isinstance(prompt, str) and not self.turns.actor.template:
            return prompt + more
        *earlier, last = as_turns(prompt)
        turns, tools = [*earlier, last | {"content": last["content"] + more}], self.toolbox.schemas
        return (
            conversation(turns, template_kwargs(prompt) | {"tools": tools})
            if tools
            else with_turns(prompt, turns)
        )


class Fault(UserError):
    """Of the environment, and not of the model."""


@dataclass
class Episode:
    rules: Rules
    prompt: Prompt
    columns: dict[str, Any]
    seed: int | None  # of the samples
    group_seed: int  # for the environment
    environments: list[Any] = field(default_factory=list)  # the one that is open, if any
    reward: Any = None

    def script(self) -> Script:
        rules = self.rules.toolbox.rules
        for tries in range(1, rules.retries + 2):
            try:
                yield from self._play()
                return
            except Fault as fault:
                if stop_request.number:  # the same signal may have ended its workers
                    raise Interrupted(128 + stop_request.number) from fault
                if tries > rules.retries and rules.on_error == "stop":
                    raise UserError(str(fault)) from fault.__cause__
                what_next = (
                    "on_error is skip" if tries > rules.retries else f"retry {tries} of {rules.retries}"
                )
                log.warning(f"{str(fault).splitlines()[0]} ({what_next})")
            yield Call("the environment to close", self.close, rules.timeout)
            if tries <= rules.retries:
                yield Call("a retry", partial(time.sleep, attempts.backoff(tries)), None)
        self._begin("")
        self._add(list(self.opened.ids[-1:]), None)  # a row must have a token
        self.ending = "error"

    def close(self) -> Any:
        """At most once, in whichever thread comes first."""
        try:
            environment = self.environments.pop()
        except IndexError:
            return None
        return environment.close() if "close" in self.rules.toolbox.methods else None

    def transcript(self) -> Transcript:
        said = [each["content"] for each in self.messages if each["role"] == "assistant"]
        transcript = Transcript(
            said[-1] if said else "", self.messages or [{"role": "assistant", "content": ""}]
        )
        transcript.shown, transcript.ending, transcript.counts = self.shown, self.ending, dict(self.counts)
        return transcript

    def _begin(self, more: str) -> None:
        self.opened: TokenizedPrompt = self.rules.turns.actor.encode(self.rules.opening(self.prompt, more))
        self.actions: list[int] = []
        self.trained: list[bool] = []
        self.logprobs: list[float] = []
        self.messages: list[Message] = []
        self.shown: list[Message] = []
        self.counts: Counter[str] = Counter()

    def _add(self, ids: list[int], logprobs: list[float] | None) -> None:
        self.actions += ids
        self.trained += [logprobs is not None] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)

    def _play(self) -> Script:
        toolbox = self.rules.toolbox
        if (factory := toolbox.factory) is not None:
            yield from self._ask("its factory", lambda: self.environments.append(factory()))
        more = yield from self._method("reset", self._reset)
        self._begin(self._text_from("reset", more) or "")
        self.ending = yield from self._converse()
        self.reward = yield from self._method("get_reward", lambda method: method())

    def _converse(self) -> Generator[Request | Call, Any, str]:
        """Returns why the episode has ended."""
        rules, actor, pasts = self.rules, self.rules.turns.actor, [None]
        budget, kwargs = actor.settings.max_new_tokens, template_kwargs(rules.opening(self.prompt))
        while True:
            turn, before = self.counts["turns"], (*self.opened.ids, *self.actions)
            seed = derive_seed(self.seed, "turn", turn) if turn and self.seed is not None else self.seed
            written: Written = yield Request(0, before, seed, budget - len(self.actions), pasts.pop())
            self._add(written.actions, written.logprobs)
            self.counts["turns"] += 1
            # Held in one place, so that it is freed once it is used.
            pasts, written.past = [written.past], None
            replies = yield from self._answer(before, written)
            if not written.stopped:
                return "length"
            if not replies:
                return "environment" if "step" in rules.toolbox.methods else "answer"
            if self.counts["turns"] == rules.max_turns:
                return "max_turns"
            ids = rules.turns.reply_ids(written.actions[-1], replies, kwargs)
            if len(self.actions) + len(ids) >= budget:
                return "length"
            actor.embeddable.require(ids)
            self._add(ids or written.actions[-1:], None)
            self.messages += replies
            self.shown += [{"role": each["role"], "content": each["content"]} for each in replies]

    def _answer(
        self, before: tuple[int, ...], written: Written
    ) -> Generator[Request | Call, Any, list[Message]]:
        """Note the model's turn, and return what it is told in reply."""
        turns = self.rules.turns
        text = turns.actor.text_of(TokenizedPrompt(before), written.actions)
        self.messages.append({"role": "assistant", "content": text})
        self.shown.append({"role": "assistant", "content": text})
        if not written.stopped:
            return []
        try:
            self.messages[-1] = turns.message(before, written.actions, text)
        except ValueError as error:
            return [self._result(UNKNOWN, Outcome(None, error, 0.0))]
        replies = []
        if calls := self.messages[-1].get("tool_calls"):
            self.shown[-1]["content"] = turns.as_written(written.actions)
            tools = self.rules.toolbox.tools_with(self.environments[-1] if self.environments else None)
            for name, arguments in (call["function"].values() for call in calls):
                if name in tools:
                    run = partial(_as_text, tools[name], deepcopy(arguments))
                    replies.append(
                        self._result(name, (yield Call(f"the tool {name}", run, self.rules.tool_timeout)))
                    )
                else:
                    absent = ValueError(
                        f"There is no tool {one_line(name, 60)}. There are: {', '.join(tools)}."
                    )
                    replies.append(self._result(UNKNOWN, Outcome(None, absent, 0.0)))
        elif (
            said := self._text_from("step", (yield from self._method("step", lambda step: step(text))))
        ) is not None:
            replies.append({"role": "user", "content": turns.bounded(said, self.rules.max_result_tokens)})
        return replies

    def _result(self, name: str, outcome: Outcome) -> Message:
        """An error is the model's to see, in TRL's form."""
        text, error, seconds = outcome
        if isinstance(error, TimedOut):
            error = TimeoutError(f"The tool took longer than {self.rules.tool_timeout:g} s.")
        if error is not None:
            text = str({"error": scrubbed(str(error)) or type(error).__name__})
        self.counts.update(
            {f"calls/{name}": 1, f"errors/{name}": error is not None, f"time/tool/{name}": seconds}
        )
        return {
            "role": "tool",
            "name": name,
            "content": self.rules.turns.bounded(text, self.rules.max_result_tokens),
        }

    def _reset(self, reset: Callable[..., Any]) -> Any:
        given = {"seed": self.group_seed, **deepcopy(self.columns), "prompt": deepcopy(self.prompt)}
        return reset(**taken_by(reset, given))

    def _method(self, name: str, call: Callable[[Any], Any]) -> Generator[Request | Call, Any, Any]:
        if name not in self.rules.toolbox.methods:
            return None
        return (yield from self._ask(name, partial(call, getattr(self.environments[-1], name))))

    def _ask(self, name: str, function: Callable[[], Any]) -> Generator[Request | Call, Any, Any]:
        toolbox = self.rules.toolbox
        who = f"environment {toolbox.name}, in {name},"
        value, error, _ = yield Call(f"the {who[:-1]}", function, toolbox.rules.timeout)
        if isinstance(error, TimedOut):
            raise Fault(f"The {who} took longer than its timeout of {toolbox.rules.timeout:g} s.")
        if error is not None:
            raise Fault(str(blame(f"The {who}", error))) from error
        return value

    def _text_from(self, method: str, value: Any) -> str | None:
        if not isinstance(value, str | None):
            raise Fault(
                f"The environment {self.rules.toolbox.name}, in {method}, must return text or None, but returned "
                f"{one_line(repr(value), 60)}."
            )
        return value


def _as_text(tool: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Making text of a result is the tool's own code too."""

    async def awaited() -> str:
        return str(await result)

    return awaited() if inspect.isawaitable(result := tool(**arguments)) else str(result)
