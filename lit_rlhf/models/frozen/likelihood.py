"""Frozen language models that say how likely a text is, without holding tokens × vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from lit_rlhf.common import require
from lit_rlhf.fast.head import LinearHead, linear_head, run_model, score_actions
from lit_rlhf.fast.packing import Packer
from lit_rlhf.fast.passes import in_passes
from lit_rlhf.fast.switch import need, takes, trial
from lit_rlhf.functional.padding import padded_inputs
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.chat import ChatTemplate
from lit_rlhf.models.families import actor_class
from lit_rlhf.models.frozen.base import FrozenTextModel
from lit_rlhf.models.loading.pretrained import Pretrained
from lit_rlhf.models.loading.quiet import quiet_transformers
from lit_rlhf.models.text import text_ids, window
from lit_rlhf.records import Prompt, join, transcript

Continued = tuple[tuple[int, ...], tuple[int, ...]]  # the tokens that are given, and those that are scored


class CausalLikelihood(FrozenTextModel):
    def __init__(self, pretrained: Pretrained, dtype: torch.dtype = torch.float32) -> None:
        # transformers would load a masked LM as a causal one, which then sees the tokens that it predicts.
        require(
            actor_class(pretrained) is CausalActor,
            f"{pretrained.name} is not a causal language model, so it gives no perplexity. "
            "For a masked language model, use masked_fluency.",
        )
        super().__init__(pretrained.load(AutoModelForCausalLM, dtype), pretrained.tokenizer)
        with quiet_transformers():
            self.packer = Packer(self.model)
            probe = padded_inputs([(1, 2)], self.model.device)
            self.fused_head = linear_head(self.model, {**probe, "use_cache": False})
        if not self.fused_head:
            self._bound_logits()

    @torch.no_grad()
    def perplexity(
        self, prompts: Sequence[Prompt], responses: Sequence[str], max_length: int | None = None
    ) -> Tensor:
        """exp(−mean log p(response token | all before it)), [N] on the CPU. With no token to score, infinity."""
        limit = self.limit(max_length)
        rows = [self._encode(*row, limit) for row in zip(prompts, responses, strict=True)]
        result = torch.full((len(rows),), torch.inf, dtype=torch.float64)
        if places := [place for place, (_, scored) in enumerate(rows) if scored]:
            rows = [rows[place] for place in places]
            first_use: dict[tuple[int, ...], int] = {}
            groups = [first_use.setdefault(given, len(first_use)) for given, _ in rows]
            logprobs = in_passes(
                self._mean_logprobs,
                rows,
                [len(given) + len(scored) for given, scored in rows],
                self.model.device,
                groups=groups if self.packer.fits else None,
                tokens_per_pass=self.tokens_per_pass,
            )
            result[places] = (-logprobs.cpu().double()).exp()
        return result

    def _encode(self, prompt: Prompt, response: str, limit: int) -> Continued:
        """What is too long is taken from the start of the prompt, and then from the end of the response."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            prompt = window(tokenizer, prompt, limit, "start")
        if isinstance(prompt, str) or not tokenizer.chat_template:
            # A word may straddle the boundary, so the two are tokenised as one text.
            given, ids = (self._opened(text) for text in (transcript(prompt), join(prompt, response)))
            differing = (place for place, token in enumerate(given) if ids[place : place + 1] != [token])
            start = max(next(differing, len(given)), 1)
        else:
            template = ChatTemplate(tokenizer)
            text = window(tokenizer, template.render(prompt, open_turn=True), limit, "start")
            given = template.ids(prompt, open_turn=True, limit=1)[:1] + template.tokenize(text)[1:]
            ids, start = given + text_ids(tokenizer, response, special=False), len(given)
        scored = ids[start : start + limit - 1]
        lost = max(start + len(scored) - limit, 0)
        return tuple(ids[:1] + ids[1 + lost : start]), tuple(scored)

    def _opened(self, text: str) -> list[int]:
        """The ids behind one BOS, or else an EOS, so that the first word is predicted too."""
        bos, ids = self.tokenizer.bos_token_id, text_ids(self.tokenizer, text, special=False)
        opening = self.tokenizer.eos_token_id if bos is None else bos
        return ids if opening is None or ids[:1] == [opening] else [opening, *ids]

    def _mean_logprobs(self, rows: list[Continued]) -> Tensor:
        prefixes, scored = zip(*rows, strict=True)
        inputs, positions = self.packer(self.model, prefixes, [ids[:-1] for ids in scored])
        output = run_model(
            self.model,
            {**inputs, "use_cache": False},
            lambda hidden: hidden.flatten(0, 1).index_select(0, positions),
            logits=not self.fused_head,
        )
        tokens = torch.tensor([token for ids in scored for token in ids], device=positions.device)
        logprobs, _ = score_actions(self.model, self.fused_head, output, tokens, 1.0)
        return torch.stack([each.mean() for each in logprobs.split([len(ids) for ids in scored])])


class MaskedLikelihood(FrozenTextModel):
    def __init__(self, pretrained: Pretrained, dtype: torch.dtype = torch.float32) -> None:
        require(
            type(pretrained.config) in AutoModelForMaskedLM._model_mapping,
            f"{pretrained.name} is not a masked language model. For a causal one, use causal_fluency.",
        )
        super().__init__(pretrained.load(AutoModelForMaskedLM, dtype), pretrained.tokenizer)
        with quiet_transformers():
            self.linear_head = takes(self.model, "single rows of the LM head", self._try_dot_products)
        if not self.linear_head:
            self._bound_logits()

    def mean_logit(self, texts: Sequence[str], max_length: int | None = None) -> Tensor:
        """The mean of logits[t, token t] over each unmasked text and its special tokens, [N] on the CPU."""

        def run(inputs: dict[str, Tensor]) -> Tensor:
            logits = self._by_dot_products(inputs) if self.linear_head else self._from_all_logits(inputs)
            mask = inputs["attention_mask"]
            return logits.masked_fill(mask == 0, 0).sum(1) / mask.sum(1)

        return self._over_texts(run, texts, max_length)

    def _by_dot_products(self, inputs: dict[str, Tensor]) -> Tensor:
        """Each token's own logit [B, L], from its one row of the LM head."""
        ids, layer = inputs["input_ids"], self.model.get_output_embeddings()
        hidden = run_model(self.model, inputs, lambda hidden: hidden.flatten(0, 1), logits=False).hidden
        logits = torch.linalg.vecdot(hidden.float(), layer.weight[ids.flatten()].float()).view(ids.shape)
        return logits if layer.bias is None else logits + layer.bias[ids]

    def _from_all_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.model(**inputs).logits.gather(2, inputs["input_ids"][..., None])[..., 0].float()

    def _try_dot_products(self) -> None:
        inputs, calls = padded_inputs([(3, 2, 3, 4), (4, 3, 2, 2)], self.model.device), []
        need(head := self.model.get_output_embeddings(), "it names no LM head")
        with head.register_forward_hook(lambda *_: calls.append(1)):
            expected = self._from_all_logits(inputs)
        need(calls and linear_head(self.model, inputs) == LinearHead(), "its LM head is not one linear layer")
        trial(lambda: [self._by_dot_products(inputs)], lambda: [expected])
