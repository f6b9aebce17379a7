"""The actor for decoder-only language models."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from lit_rlhf.common import require
from lit_rlhf.fast.compiled import StaticStep
from lit_rlhf.fast.graphs import GraphedStep
from lit_rlhf.fast.packing import Packer, padded
from lit_rlhf.fast.slots import FixedStep, SlotDecoder
from lit_rlhf.fast.switch import fits, takes
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.balancing import BalancingLoss
from lit_rlhf.models.decode_loop import Batcher, Decoder, StaticBatcher
from lit_rlhf.models.decoders import CachedDecoder, PlainDecoder, RestartingDecoder
from lit_rlhf.models.decoding import TokenActor, decoding_trial
from lit_rlhf.models.sharding import is_sharded
from lit_rlhf.models.targets import Target, Targets
from lit_rlhf.models.text import text_ids
from lit_rlhf.records import Prompt
from lit_rlhf.records.image_tokens import image_inputs
from lit_rlhf.records.images import pictures_of
from lit_rlhf.records.requests import Requests
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt

# How much of the prompt a response is read behind, so that its first space survives (de)tokenising.
_LEAD_TOKENS = 4


@torch.no_grad()
def _require_rows_apart(model: Any) -> None:
    short: tuple[int, ...] = (2, 3, 1)
    together, alone = (PlainDecoder(model, rows).start().hidden[0] for rows in ([short, short * 3], [short]))
    require(
        not (together - alone).norm() > 2e-3 * alone.norm(),
        f"{type(model).__name__} is not supported, because its output for a row depends on the padding behind it.",
    )


def _check(model: Any, batcher: Batcher) -> Callable[[], None]:
    return partial(decoding_trial, model, batcher, StaticBatcher(partial(PlainDecoder, model), 3))


class CausalActor(TokenActor):
    auto_class = AutoModelForCausalLM
    balancing: BalancingLoss | None = None
    refills = shares_context = True

    def __init__(self, model: Any, tokenizer: Any, settings: ActorSettings) -> None:
        self.packer = Packer(model)
        # In 16 bits, rounding could look like a leak between rows.
        if model.dtype == torch.float32 and model.device.type != "meta":
            _require_rows_apart(model)
        self.has_slots = self.packer.fits and fits(
            model, "continuous batching", _check(model, SlotDecoder(model, 3))
        )
        self.cached = model.device.type != "meta" and fits(
            model, "transformers' KV cache", _check(model, StaticBatcher(partial(CachedDecoder, model), 3))
        )
        self.static_step: StaticStep | None = None
        self.has_graphs: bool | None = None  # known once it has sampled on a GPU
        super().__init__(model, tokenizer, settings)
        self.targets = Targets(self.template, self.ends)

    def compile_decoding(self, device: torch.device) -> None:
        model, head = self.model, self.fused_head
        require(
            self.has_slots
            and head is not None
            and takes(model, "a static step", _check(model, SlotDecoder(model, 3, static=StaticStep(head)))),
            f"compile_decoding does not fit {type(model).__name__}: it needs fast_paths, full attention or a sliding "
            "window in every layer, and a linear LM head.",
        )
        self.static_step = self.static_step or StaticStep.compiled(head, device)  # type: ignore[arg-type]

    @property
    def packs_updates(self) -> bool:
        """Whether an update's pass has no padding, and reads a prompt once for all the rows that share it."""
        is_two_way = self.vision and self.vision.family.is_two_way
        return self.packer.fits and not (is_two_way or self.balancing or self.packer.rotary_limit)

    @property
    def _copying_obstacle(self) -> str | None:
        return "decoding is compiled" if self.static_step else None

    def _batcher(self, requests: Requests, slots: int) -> Batcher:
        longest = sys.maxsize if requests.continues else requests.longest  # replies have no known length
        if self.has_slots and not self.packer.depends_on_length(longest):
            return SlotDecoder(self.model, slots, may_share=not requests.continues, static=self._fixed_step())
        return super()._batcher(requests, slots)

    def _fixed_step(self) -> FixedStep | None:
        model, head = self.model, self.fused_head
        # Capturing through FSDP's hooks is untried, and a capture that fails ends the run.
        if self.static_step or head is None or model.device.type != "cuda" or is_sharded(self):
            return self.static_step
        if self.has_graphs is None:
            decoder = SlotDecoder(model, 3, static=GraphedStep(head, on_trial=True))
            self.has_graphs = takes(model, "CUDA graphs", _check(model, decoder))
        return GraphedStep(head) if self.has_graphs else None

    def _decoder(self, prompts: list[tuple[int, ...]]) -> Decoder:
        if not self.cached:
            return PlainDecoder(self.model, prompts)
        make, limit = partial(CachedDecoder, self.model), self.packer.rotary_limit
        return RestartingDecoder(make, prompts, limit) if limit else make(prompts)

    def _idle_pass(self, batcher: Batcher) -> None:
        PlainDecoder(self.model, [(0,)]).start()

    def _inputs(self, rollout: Rollout) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        # The prompt's last token predicts the first action, and the last action predicts nothing.
        prompts, actions = [prompt.ids for prompt in rollout.prompts], rollout.action_lists()
        balances = self.balancing is not None and self.balancing.is_recording
        # Our packed attention is causal throughout.
        is_two_way = self.vision and self.vision.family.is_two_way and image_inputs([*prompts, *actions])
        if is_two_way or balances or self.packer.depends_on_length(max(rollout.total_lengths())):
            # Here the last action counts too, so each row is read whole and by itself.
            inputs, positions = padded(prompts, actions, self.model.device, unscored=1)
        else:
            inputs, positions = self.packer(self.model, prompts, [row[:-1] for row in actions])
        options = {"use_cache": False} | ({"output_router_logits": True} if balances else {})
        return {**inputs, **options}, lambda hidden: hidden.flatten(0, 1).index_select(0, positions)

    def given(self, prompt: Prompt, responses: Sequence[str]) -> Rollout:
        """Where prompt and responses do not fit the context together, the prompt gives way first."""
        encoded = self.encode(prompt)
        rollout = self.teacher_force([encoded] * len(responses), responses)
        if self.limits.max_new_tokens or (rollout.stopped.all() and not encoded.truncated):
            return rollout
        targets = (self.target(encoded, response, self.context) for response in responses)
        longest = max(len(target.ids) - len(encoded.ids) for target in targets)
        encoded = self.encode(prompt, self.limits.prompt_before(longest))
        return self.teacher_force([encoded] * len(responses), responses)

    def target(self, prompt: TokenizedPrompt, response: str, limit: int) -> Target:
        if prompt.messages is None:
            return super().target(prompt, response, limit)
        target = self.targets.of(prompt.messages, response, len(prompt.ids) + limit)
        if pictures := pictures_of(prompt.messages):
            return target._replace(ids=self.template.reader_of_images().marked(target.ids, pictures))
        return target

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
