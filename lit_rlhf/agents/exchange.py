"""What an agent asks of the model and what it gets back, whichever of OpenAI's APIs carried them."""

import hashlib
import json
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lit_rlhf.records import Message


class ApiError(Exception):
    """A request that is refused. The client gets it in OpenAI's form, and the run goes on."""

    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Query:
    """One request. Its messages are as chat templates take them: text, and calls with parsed arguments."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    tool_choice: str = "auto"  # or none, or required
    required_tool: str | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    max_tokens: int | None = None
    # The request's own options, which training ignores.
    sampling: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def gists(self) -> list[str]:
        return list(map(gist, self.messages))

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the reply while training."""
        return digest_of(
            self.gists, self.tools, self.tool_choice, self.required_tool, self.stop, self.n, self.max_tokens
        )


@dataclass(frozen=True)
class Choice:
    """One reply of the model."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # each has an `id`, and a `function` with parsed `arguments`
    finish_reason: str  # stop, length or tool_calls
    tokens: int


@dataclass(frozen=True)
class Answer:
    id: str
    prompt_tokens: int
    choices: list[Choice]

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)


@dataclass(eq=False)
class ModelCall:
    """A query on its way from the server's thread to the sampler's, which resolves `answer`."""

    query: Query
    is_retry: bool = False  # the client says so
    is_abandoned: bool = False  # the client hung up before it had the answer
    answer: "Future[Answer]" = field(default_factory=Future)


def expired_key() -> ApiError:
    return ApiError("The API key is unknown, or its episode has ended.", status=401, code="invalid_api_key")


def gist(message: Message) -> str:
    """Return a message without what clients rewrite: ids, JSON spacing and white space around a reply."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps(
        [message["role"], content, calls, *message.get("images", ())], sort_keys=True, default=str
    )


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
