"""Recording the responses that we sample, so that TRL can train on the same ones."""

from collections import defaultdict, deque
from typing import Any

# The token ids of each prompt and response, in the order of sampling.
Responses = list[tuple[list[int], list[int]]]


def record(ours: Any) -> Responses:
    """Return a list that fills as our trainer trains."""
    responses: Responses = []
    roll_out = ours.module.roll_out

    def recording(*arguments: Any, **named: Any) -> Any:
        rollout = roll_out(*arguments, **named)
        responses.extend(
            zip((list(each.ids) for each in rollout.prompts), rollout.action_lists(), strict=True)
        )
        return rollout

    ours.module.roll_out = recording
    return responses


def replay(theirs: Any, responses: Responses) -> None:
    """Make TRL's trainer take these responses in place of sampling. It does all the rest itself."""
    waiting: defaultdict[tuple[int, ...], deque[list[int]]] = defaultdict(deque)
    for prompt, response in responses:
        waiting[tuple(prompt)].append(response)

    def generate(prompts: list[list[int]], *_: Any) -> Any:
        if not all(waiting[tuple(prompt)] for prompt in prompts):
            raise SystemExit("TRL asked for a prompt whose tokens we have no response to.")
        ids = [waiting[tuple(prompt)].popleft() for prompt in prompts]
        # GRPO also expects the sampler's log-probabilities and mask, which only vLLM gives.
        return (ids, None, None) if theirs.training.method == "grpo" else ids

    theirs.trainer._generate_single_turn = generate
