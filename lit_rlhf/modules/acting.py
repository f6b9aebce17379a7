"""A module that trains an actor: drawing and scoring rollouts with the rows shared over the ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rlhf.common import require, require_range
from lit_rlhf.models.actor import Actor, ActorSettings, Sampling
from lit_rlhf.models.families import load_actor
from lit_rlhf.models.generation import respond
from lit_rlhf.models.sharding import unsharded
from lit_rlhf.models.text import Side
from lit_rlhf.modules.base import TuningModule
from lit_rlhf.modules.engine import Opener
from lit_rlhf.records import Example, Prompt
from lit_rlhf.records.rollout import ActorOutput, Context, Rollout


class ActorModule(TuningModule):
    actor: Actor
    needs_responses = False

    def __init__(
        self,
        *args: Any,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        chat: bool | None = None,
        max_prompt_tokens: int | None = None,
        truncate: Side | None = None,
        max_new_tokens: int | None = None,
        stop: str | list[str] | None = None,
        stop_after: int | None = None,
        rollout_batch_size: int = 128,
        sharded_generation: bool = False,
        compile_decoding: bool = False,
        **kwargs: Any,
    ) -> None:
        """Options for prompts and responses. One left unset keeps what the starting model was tuned with.

        Args:
            prompt_template: Text around each prompt, or a conversation's last question, which stands in it
                as {prompt}.
            system_prompt: Opens each conversation that has none. It makes plain prompts conversations.
            chat: Put plain prompts in the model's chat template. Conversations always are.
            max_prompt_tokens: A longer prompt loses content, never its template. Default: 512, or what fits.
            truncate: The side of a long prompt that is cut. Default: end.
            max_new_tokens: The longest response. Default: 32.
            stop: Strings that end a response. The token that completes one stays in it.
            stop_after: Tokens to write before a stop string counts. Default: 0.
            rollout_batch_size: Responses that one device generates or scores at once.
            sharded_generation: Under FSDP, generate without ever holding the whole model. It is slower.
            compile_decoding: Compile a causal model's decoding step, which on a GPU makes it a CUDA graph.
        """
        super().__init__(*args, **kwargs)
        require_range("rollout_batch_size", rollout_batch_size, 1)
        given = {
            "prompt_template": prompt_template,
            "system_prompt": system_prompt,
            "chat": chat,
            "max_prompt_tokens": max_prompt_tokens,
            "truncate": truncate,
            "max_new_tokens": max_new_tokens,
            "stop": [stop] if isinstance(stop, str) else stop,
            "stop_after": stop_after,
        }
        self._actor_settings: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        ActorSettings(**self._actor_settings)  # refuses an impossible value before any model loads
        self.rollout_batch_size = rollout_batch_size
        self.sharded_generation = sharded_generation
        self.compile_decoding = compile_decoding

    def _build(self, open_part: Opener, dtype: torch.dtype) -> None:
        self.actor = load_actor(open_part("model"), dtype, **self._actor_settings)

    def configure_model(self) -> None:
        super().configure_model()
        if self.compile_decoding and self._trainer:
            require(
                not self.sharded,
                "compile_decoding cannot work with strategy fsdp, whose weights move. Use ddp.",
            )
            self.actor.compile_decoding(self.ranks.device)

    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        return {"model": ("actor", {"actor": asdict(self.actor.settings)})}

    def generate(
        self,
        prompts: Sequence[Prompt] | str,
        *,
        greedy: bool = False,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[str]:
        """One response a prompt, from the weights as they are now. Under FSDP every rank must call it."""
        self.build()
        prompts = [prompts] if isinstance(prompts, str) else prompts
        sampling = Sampling(temperature, top_k, top_p)
        with unsharded(self.actor):
            return [texts[0] for texts in respond(self.actor, prompts, sampling, greedy=greedy, seed=seed)]

    def _encode(self, examples: Sequence[Example]) -> list[Context]:
        return [self.actor.encode(example.prompt) for example in examples]

    def _sample(
        self, contexts: Sequence[Context], seeds: Sequence[int | None], temperature: float
    ) -> Rollout:
        """One response a row, on every rank."""
        lockstep = self.sharded and self.sharded_generation
        sampling = Sampling(temperature, any_rank=self.ranks.any if lockstep else None)

        def sample(rows: list[int]) -> Rollout:
            return self.actor.sample([contexts[row] for row in rows], [seeds[row] for row in rows], sampling)

        with nullcontext() if lockstep else unsharded(self.actor):
            return Rollout.concat(self.ranks.map(sample, len(contexts), self.rollout_batch_size))

    def replay(self, examples: Sequence[Example]) -> Rollout:
        """The data's own responses as a rollout, not yet scored."""
        responses = [example.response for example in examples if example.response is not None]
        require(
            len(responses) == len(examples),
            f"{type(self).__name__} needs a response in every row of the data.",
        )
        return self.actor.replay(self._encode(examples), responses)

    @torch.no_grad()
    def rescored(
        self, actor: Callable[..., ActorOutput], rollout: Rollout, temperature: float | None
    ) -> Rollout:
        """The rollout with the log-probabilities and values of a full pass by `actor`, on every rank."""

        def score(rows: list[int]) -> list[Tensor]:
            output = actor(rollout.select(rows), temperature)
            return [row.clone() for row in torch.stack([output.logprobs, output.values], 2).cpu()]

        limit = min(self.rollout_batch_size, self.micro_batch_size or self.rollout_batch_size)
        both = pad_sequence(self._each_row(score, rollout.total_lengths(), limit), batch_first=True)
        return replace(rollout, logprobs=both[..., 0], values=both[..., 1])

    @staticmethod
    def _shape_metrics(rollout: Rollout) -> dict[str, float]:
        return {
            "length": float(rollout.lengths.float().mean()),
            "stopped": float(rollout.stopped.float().mean()),
            "truncated_prompts": float(sum(context.truncated for context in rollout.contexts)),
        }
