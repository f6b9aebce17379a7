"""The actor for decoder-only language models."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from lit_rlhf.common import require
from lit_rlhf.fast.attention import CACHE
from lit_rlhf.fast.cache import grow_in_place
from lit_rlhf.fast.compiled import StaticDecoder, StaticSteps
from lit_rlhf.fast.head import ModelOutput, run_model
from lit_rlhf.fast.packing import Packer, additive_mask, padded
from lit_rlhf.fast.switch import fits, need, takes
from lit_rlhf.functional.padding import padded_inputs
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.balancing import BalancingLoss
from lit_rlhf.models.decoding import Decoder, TokenActor, decoding_trial, run_last
from lit_rlhf.models.targets import Target, Targets
from lit_rlhf.models.text import context_length, text_ids
from lit_rlhf.records import Prompt
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt

# How much of the prompt a response is read behind, so that its first space survives (de)tokenising.
_LEAD_TOKENS = 4


class CachedDecoder:
    """Decodes over the model's KV cache, with prompts padded on the left and explicit positions.

    With `own_masks`, steps get a finished mask. transformers would ask the device whether one is needed.
    """

    def __init__(self, model: Any, prompts: list[tuple[int, ...]], own_masks: bool = False) -> None:
        self.model, self.own_masks = model, own_masks
        self.ragged = len(set(map(len, prompts))) > 1
        reverse = padded_inputs([prompt[::-1] for prompt in prompts], model.device)
        self.prompts, self.mask = reverse["input_ids"].flip(1), reverse["attention_mask"].flip(1)
        self.cache: Any = None

    def _run(self, ids: Tensor, mask: Tensor | None) -> ModelOutput:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        output = run_last(self.model, {**inputs, CACHE: self.cache, "use_cache": True})
        self.cache = output.cache
        return output

    def start(self) -> ModelOutput:
        output = self._run(self.prompts, None if self.own_masks and not self.ragged else self.mask)
        need(self.cache is not None, "it returns none")
        grow_in_place(self.model, self.cache)
        return output

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def advance(self, tokens: Tensor) -> ModelOutput:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        if not self.own_masks:
            return self._run(tokens[:, None], self.mask)
        return self._run(
            tokens[:, None], additive_mask(self.mask[:, None] == 1, self.model) if self.ragged else None
        )


class PlainDecoder:
    """Reads every sequence anew for each token: slow, and right for any causal model."""

    def __init__(self, model: Any, prompts: list[tuple[int, ...]]) -> None:
        self.model = model
        self.rows = prompts

    def start(self) -> ModelOutput:
        inputs, positions = padded(self.rows, [()] * len(self.rows), self.model.device)
        inputs_without_cache = {**inputs, "use_cache": False}
        return run_model(
            self.model, inputs_without_cache, lambda hidden: hidden.flatten(0, 1)[positions], logits=True
        )

    def keep(self, rows: Tensor) -> None:
        self.rows = [self.rows[row] for row in rows.tolist()]

    def advance(self, tokens: Tensor) -> ModelOutput:
        self.rows = [(*row, token) for row, token in zip(self.rows, tokens.tolist(), strict=True)]
        return self.start()


class RestartingDecoder:
    """Fills the KV cache anew when a row passes `limit`, where a rotary scheme changes for all its positions."""

    def __init__(
        self, make: Callable[[list[tuple[int, ...]]], Decoder], prompts: list[tuple[int, ...]], limit: int
    ) -> None:
        self.make, self.rows, self.limit = make, prompts, limit

    def start(self) -> ModelOutput:
        self.inner = self.make(self.rows)
        return self.inner.start()

    def keep(self, rows: Tensor) -> None:
        self.rows = [self.rows[row] for row in rows.tolist()]
        self.inner.keep(rows)

    def advance(self, tokens: Tensor) -> ModelOutput:
        self.rows = [(*row, token) for row, token in zip(self.rows, tokens.tolist(), strict=True)]
        return self.start() if self.limit + 1 in map(len, self.rows) else self.inner.advance(tokens)


@torch.no_grad()
def _require_rows_apart(model: Any) -> None:
    short: tuple[int, ...] = (2, 3, 1)
    together, alone = (PlainDecoder(model, rows).start().hidden[0] for rows in ([short, short * 3], [short]))
    require(
        not (together - alone).norm() > 2e-3 * alone.norm(),
        f"{type(model).__name__} is not supported: what it gives for a row depends on the padding behind it.",
    )


class CausalActor(TokenActor):
    auto_class = AutoModelForCausalLM
    balancing: BalancingLoss | None = None

    def __init__(self, model: Any, tokenizer: Any, settings: ActorSettings) -> None:
        self.packer = Packer(model)
        if (
            model.dtype == torch.float32 and model.device.type != "meta"
        ):  # in 16 bits, rounding could look like it
            _require_rows_apart(model)
        cached = partial(CachedDecoder, own_masks=self.packer.fits)
        self.cached = model.device.type != "meta" and fits(
            model, "a KV cache", lambda: decoding_trial(model, cached, PlainDecoder)
        )
        self.static_steps: StaticSteps | None = None
        super().__init__(model, tokenizer, settings)
        self.targets = Targets(self.template, self.ends)
        if (length := context_length(model.config, tokenizer)) is not None:
            room = length - settings.max_new_tokens
            require(
                room >= (settings.max_prompt_tokens or 1),
                f"max_new_tokens ({settings.max_new_tokens}) and max_prompt_tokens "
                f"({settings.max_prompt_tokens or 'at least 1'}) exceed the {length} tokens that the model reads.",
            )
            self.prompt_limit = min(self.prompt_limit, room)

    def compile_decoding(self, device: torch.device) -> None:
        def uncompiled(model: Any, prompts: list[tuple[int, ...]]) -> Decoder:
            return StaticDecoder(CachedDecoder(model, prompts), StaticSteps(), 2)

        check = partial(decoding_trial, self.model, uncompiled, PlainDecoder)
        require(
            self.packer.fits and self.fused_head and takes(self.model, "a static KV cache", check),
            f"compile_decoding does not fit {type(self.model).__name__}: it needs fast_paths, full attention in "
            "every layer and a plain linear LM head.",
        )
        self.static_steps = self.static_steps or StaticSteps.compiled(device)

    def release_caches(self) -> None:
        if self.static_steps is not None:
            self.static_steps.release()

    @property
    def _packing_obstacle(self) -> str | None:
        return "decoding is compiled" if self.static_steps else super()._packing_obstacle

    def _decoder(self, prompts: list[tuple[int, ...]]) -> Decoder:
        if not self.cached:
            return PlainDecoder(self.model, prompts)
        make, limit = partial(CachedDecoder, self.model, own_masks=self.packer.fits), self.packer.rotary_limit
        if limit and max(map(len, prompts)) + self.settings.max_new_tokens > limit:
            return RestartingDecoder(make, prompts, limit)
        decoder = make(prompts)
        if self.static_steps is None:
            return decoder
        return StaticDecoder(decoder, self.static_steps, self.settings.max_new_tokens)

    def _inputs(self, rollout: Rollout) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        # The prompt's last token predicts the first action, and the last action predicts nothing.
        prompts, actions = [prompt.ids for prompt in rollout.prompts], rollout.action_lists()
        balances = self.balancing is not None and self.balancing.is_recording
        if balances or self.packer.depends_on_length(max(rollout.total_lengths())):
            # Here the last action counts too, so each row is read whole and by itself.
            inputs, positions = padded(prompts, actions, self.model.device, unscored=1)
        else:
            inputs, positions = self.packer(self.model, prompts, [row[:-1] for row in actions])
        options = {"use_cache": False} | ({"output_router_logits": True} if balances else {})
        return {**inputs, **options}, lambda hidden: hidden.flatten(0, 1).index_select(0, positions)

    def _target(self, prompt: TokenizedPrompt, response: str) -> Target:
        if prompt.messages is None:
            return super()._target(prompt, response)
        return self.targets.of(prompt.messages, response, len(prompt.ids) + self.settings.max_new_tokens)

    def _check_responses(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> None:
        rows = list(zip(prompts, responses, strict=True))
        chats = [
            (prompt, response) for prompt, response in rows if self.template and not isinstance(prompt, str)
        ]
        plain = [row for row in rows if not self.template or isinstance(row[0], str)]
        self.targets.check([prompt for prompt, _ in chats], [response for _, response in chats])
        super()._check_responses([prompt for prompt, _ in plain], [response for _, response in plain])

    def _response_text(self, prompt: TokenizedPrompt, actions: list[int]) -> str:
        lead = list(prompt.ids[-_LEAD_TOKENS:])
        before, together = self._text(lead), super()._response_text(prompt, lead + actions)
        if before and together.startswith(before):
            return together[len(before) :]
        return super()._response_text(prompt, actions)

    def _response_ids(self, prompt: TokenizedPrompt, response: str) -> list[int]:
        lead = self._text(prompt.ids[-_LEAD_TOKENS:])
        before, together = (text_ids(self.tokenizer, text, special=False) for text in (lead, lead + response))
        if together[: len(before)] == before:
            return together[len(before) :]
        return super()._response_ids(prompt, response)
