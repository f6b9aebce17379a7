"""What causal models and encoder-decoders share: actions are tokens, written one at a time."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lit_rlhf.common import formerly, require
from lit_rlhf.fast.head import ModelOutput, has_linear_head, run_model, score_actions
from lit_rlhf.fast.kernels import packed_weights
from lit_rlhf.fast.shortcuts import sparse_tied_lookups
from lit_rlhf.fast.switch import trial
from lit_rlhf.functional.padding import pad_right, upload
from lit_rlhf.functional.sampling import choose, seeded_uniforms
from lit_rlhf.models.actor import Actor, ActorSettings, Sampling, distinct
from lit_rlhf.models.loading.adapting import adapter_of
from lit_rlhf.models.stopping import TurnEnds, completes_stop_string
from lit_rlhf.models.targets import Target
from lit_rlhf.models.text import text_ids
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt

# Asking a GPU which rows have finished stalls it, so it is asked only this often.
CPU_CHECK_EVERY, DEVICE_CHECK_EVERY = 1, 8


class Decoder(Protocol):
    """A batch of growing sequences. Each output is of every row's last position."""

    def start(self) -> ModelOutput: ...

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""

    def advance(self, tokens: Tensor) -> ModelOutput: ...


def run_last(model: Any, inputs: dict[str, Any]) -> ModelOutput:
    return run_model(model, inputs, lambda hidden: hidden[:, -1], logits=True)


def decoding_trial(model: Any, fast: Callable[..., Decoder], plain: Callable[..., Decoder]) -> None:
    """Raise `Unfit` unless two kinds of decoder agree through padding, repeating and dropping rows."""

    def last_output(make: Callable[..., Decoder]) -> list[Any]:
        decoder = make(model, [(1, 2, 3, 1, 3, 2), (2,)])
        decoder.start()
        decoder.keep(torch.tensor([1, 0, 1], device=model.device))
        decoder.advance(torch.tensor([1, 2, 3], device=model.device))
        decoder.keep(torch.tensor([1, 2], device=model.device))
        return list(decoder.advance(torch.tensor([3, 1], device=model.device))[:2])

    trial(lambda: last_output(fast), lambda: last_output(plain))


class TokenActor(Actor):
    def __init__(self, model: Any, tokenizer: Any, settings: ActorSettings) -> None:
        super().__init__(model, tokenizer, settings)
        self.ends = TurnEnds(model, self.template)
        self.end_tokens, rows = self.ends.tokens, len(self.head.weight)
        # An LM head is often padded with rows that no token has. They would decode to nothing, so they are never drawn.
        self.writable = min(
            rows, 1 + max(*tokenizer.get_vocab().values(), *(n for n in self.end_tokens if n < rows), 0)
        )
        probe = Rollout.unscored([TokenizedPrompt((1, 2))], [""], [[1]], [True])
        self.fused_head = has_linear_head(model, self._inputs(probe)[0])

    @abstractmethod
    def _decoder(self, prompts: list[tuple[int, ...]]) -> Decoder: ...

    @abstractmethod
    def _inputs(self, rollout: Rollout) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        """The model's inputs, and how to pick from its hidden states [B, L, H] those that predict the actions."""

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    @property
    def _packing_obstacle(self) -> str | None:
        """Why the weights cannot be packed for decoding."""
        return (
            "under LoRA, a second copy would be the largest cost in memory"
            if adapter_of(self.model)
            else None
        )

    def _score(
        self, rollout: Rollout, temperature: float | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        uses_head = temperature is not None
        with sparse_tied_lookups(self.model) if uses_head and self.fused_head else nullcontext():
            inputs, pick = self._inputs(rollout)
            output = run_model(self.model, inputs, pick, logits=uses_head and not self.fused_head)
        if temperature is None:
            return output.hidden, None, None
        actions = upload(rollout.actions[rollout.attention_mask], output.hidden.device)
        size = None if rollout.sampled is None else self.writable
        return output.hidden, *score_actions(self.model, output, actions, temperature, size)

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], sampling: Sampling
    ) -> Rollout:
        obstacle = (
            "sharded weights come and go with each pass" if sampling.any_rank else self._packing_obstacle
        )
        with packed_weights(self.model, len(prompts), obstacle):
            actions, mask, logprobs, values, stopped = self._decode(prompts, seeds, sampling)
        require(
            logprobs[mask].isfinite().all(),
            "The model's outputs are NaN or infinite. Lower lr if it was training, and use bf16-mixed, not 16-mixed.",
        )
        lengths = mask.sum(1).tolist()
        rows = zip(prompts, actions.tolist(), lengths, strict=True)
        texts = [self._response_text(prompt, row[:length]) for prompt, row, length in rows]
        padded = [torch.where(mask, each, 0)[:, : max(lengths)] for each in (actions, logprobs, values)]
        fields = (padded[0], mask[:, : max(lengths)], padded[1], padded[2], stopped)
        return Rollout(list(prompts), texts, *fields, sampled=torch.ones_like(stopped))

    def _decode(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], sampling: Sampling
    ) -> list[Tensor]:
        """Actions, mask, log-probabilities and values [N, max_new_tokens], and which rows stopped [N]."""
        device, settings, limit = self.model.device, self.settings, self.settings.max_new_tokens
        uniforms = seeded_uniforms(seeds, limit).to(device)
        actions, mask = (
            torch.zeros_like(uniforms, dtype=torch.long),
            torch.zeros_like(uniforms, dtype=torch.bool),
        )
        logprobs, values = torch.zeros_like(uniforms), torch.zeros_like(uniforms)
        stopped = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        ends = torch.tensor(self.end_tokens, dtype=torch.long, device=device)
        check_every = CPU_CHECK_EVERY if device.type == "cpu" else DEVICE_CHECK_EVERY

        unique, places = distinct(prompts)
        decoder = self._decoder(unique)
        hidden, logits, _ = decoder.start()
        if len(unique) < len(prompts):
            assert logits is not None
            places = places.to(device)
            decoder.keep(places)
            hidden, logits = hidden[places], logits[places]

        live = torch.arange(len(prompts), device=device)
        for position in range(limit):
            assert logits is not None
            tokens, logprobs[live, position] = choose(
                logits[:, : self.writable],
                uniforms[live, position],
                sampling.temperature,
                any_greedy=None in seeds,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
            )
            actions[live, position], values[live, position] = tokens, self._values(hidden)
            mask[live, position] = ~stopped[live]
            stopped[live] |= torch.isin(tokens, ends)
            is_last, checks = position + 1 == limit, (position + 1) % check_every == 0
            if settings.stop and (is_last or checks):
                first = max(position // check_every * check_every, settings.stop_after)
                lengths = self._stop_lengths(actions[live, : position + 1].tolist(), first).to(device)
                mask[live] &= torch.arange(limit, device=device) < lengths[:, None]
                stopped[live] |= lengths <= position + 1
            if is_last:
                break
            if checks and len(going := (~stopped[live]).nonzero()[:, 0]) < len(live):
                if len(going) == 0:
                    break
                decoder.keep(going)
                live, tokens = live[going], tokens[going]
            if sampling.any_rank:
                sampling.any_rank(True)
            hidden, logits, _ = decoder.advance(tokens)
        if sampling.any_rank:
            self._idle(decoder, sampling.any_rank)
        return [each.cpu() for each in (actions, mask, logprobs, values, stopped)]

    def _stop_lengths(self, rows: list[list[int]], first: int) -> Tensor:
        """Each row's length up to its first stop string that ends at `first` or later, or more than any length."""

        def length(row: list[int]) -> int:
            ends = range(first + 1, len(row) + 1)
            stops = (
                end for end in ends if completes_stop_string(self.tokenizer, row[:end], self.settings.stop)
            )
            return next(stops, self.settings.max_new_tokens + 1)

        return torch.tensor([length(row) for row in rows])

    def _idle(self, decoder: Decoder, any_rank: Callable[[bool], bool]) -> None:
        """Keep one row running while other ranks still need this one's shards."""
        first = torch.zeros(1, dtype=torch.long, device=self.model.device)
        decoder.keep(first)
        while any_rank(False):
            decoder.advance(first)

    @formerly("replay")
    def teacher_force(self, prompts: Sequence[TokenizedPrompt], responses: Sequence[str]) -> Rollout:
        """A response ends with the end-of-turn token, unless `max_new_tokens` cuts it off first."""
        read, actions, masks, stopped = [], [], [], []
        for prompt, response in zip(prompts, responses, strict=True):
            ids, trained, start = self._target(prompt, response)
            self.embeddable.require(ids)
            first, end = min(trained.index(True), start), start + self.settings.max_new_tokens
            read.append(prompt._replace(ids=tuple(ids[:first])))
            actions.append(ids[first:end])
            masks.append(trained[first:end])
            stopped.append(len(ids) <= end)
        rollout = Rollout.unscored(read, list(map(str, responses)), actions, stopped)
        return replace(rollout, loss_mask=pad_right(masks).bool())

    def _target(self, prompt: TokenizedPrompt, response: str) -> Target:
        actions = self._response_ids(prompt, response) + self.end_tokens[:1]
        require(actions, "A response is empty, and the model has no end-of-sequence token to learn.")
        return Target(
            [*prompt.ids, *actions], [False] * len(prompt.ids) + [True] * len(actions), len(prompt.ids)
        )

    def _response_ids(self, prompt: TokenizedPrompt, response: str) -> list[int]:
        return text_ids(self.tokenizer, response, special=False)

    def _response_text(self, prompt: TokenizedPrompt, actions: list[int]) -> str:
        return self._text(actions[:-1] if actions[-1] in self.end_tokens else actions)

    def _text(self, ids: Sequence[int]) -> str:
        skips = not self.settings.keep_special_tokens
        return self.tokenizer.decode(list(ids), skip_special_tokens=skips, clean_up_tokenization_spaces=False)
