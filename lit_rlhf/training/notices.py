"""What a run says as it starts, where it would otherwise learn something else than its user expects."""

from typing import Any

import torch

from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.loading.adapting import adapter_of
from lit_rlhf.models.loading.vocabulary import is_untrained
from lit_rlhf.models.sharding import is_sharded
from lit_rlhf.records import Example

_ROWS_COMPARED = 200


def notices_of(module: Any) -> list[str]:
    network = next(module.children())
    notices = [*module.data.notices, *(network.template.notices if hasattr(network, "template") else ())]
    if isinstance(network, CausalActor) and not is_sharded(network):
        notices += _unteachable_end(network, module.data.splits["train"][0])
    if retokenized(module):
        notices.append(
            "Responses now get the chat template's own tokens, which differ from those that this run has trained on "
            "so far. It carries on with the template's."
        )
    return notices


def _unteachable_end(actor: CausalActor, row: Any) -> list[str]:
    head, ends = actor.head, actor.ends.answer
    is_frozen = not any(each.requires_grad for each in head.parameters())
    if not (adapter_of(actor.model) and is_frozen and ends and actor.encode(row.prompt).messages):
        return []
    if ends[0] >= len(head.weight) or not is_untrained(head.weight, ends[0]):
        return []
    if _chance_of_stopping(actor) > 0.3:  # some chat models have learned it all the same
        return []
    name = next(path for path, each in actor.model.named_modules() if each is head).rpartition(".")[2]
    return [
        f"The end-of-turn token {actor.tokenizer.decode(ends)} is untrained in this model, and LoRA leaves the LM head "
        f"frozen, so it will not learn to stop. Set lora.modules_to_save to [{name}], or start from a chat model."
    ]


@torch.no_grad()
def _chance_of_stopping(actor: CausalActor) -> float:
    """After an answer that is plainly complete."""
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ids = torch.tensor(
        [actor.targets.of(question, "The capital of France is Paris.").ids], device=actor.model.device
    )
    return float(actor.model(ids[:, :-1], use_cache=False).logits[0, -1].float().softmax(0)[ids[0, -1]])


def retokenized(module: Any) -> bool:
    """Whether it resumes a run of release 0.1, which put a response's raw text behind the generation prompt."""
    actor, resumed = getattr(module, "actor", None), module.resumed
    if not (
        resumed
        and "began" not in resumed["state"]
        and module.needs_responses
        and isinstance(actor, CausalActor)
    ):
        return False

    def differs(row: Example) -> bool:
        prompt = actor.encode(row.prompt)
        now, before = (
            actor.teacher_force([each], [row.response or ""])
            for each in (prompt, prompt._replace(messages=None))
        )
        return now.action_lists() != before.action_lists()

    rows = module.data.splits["train"]
    return any(map(differs, rows if module.has_rewards else rows[:_ROWS_COMPARED]))
