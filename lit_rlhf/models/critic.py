"""A value model of its own: an actor of the policy's family, of which only the value head is read."""

import torch
from transformers import AutoModelForSequenceClassification

from lit_rlhf.models.actor import Actor
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.families import build_actor, require_same_actions
from lit_rlhf.models.loading.pretrained import Pretrained
from lit_rlhf.models.scorer import ScorerSettings


def load_critic(pretrained: Pretrained, policy: Actor, dtype: torch.dtype) -> Actor:
    """From a decoder reward model, the value after a whole response starts as that model's reward."""
    require_same_actions(policy, pretrained, "critic")
    classifies = any(
        name.endswith("ForSequenceClassification") for name in pretrained.config.architectures or []
    )
    classifies |= pretrained.adapter is not None and pretrained.adapter.classifies
    scores = "scorer" in pretrained.settings or (classifies and pretrained.config.num_labels == 1)
    score_weight = None
    if scores and isinstance(policy, CausalActor):
        score_weight = (
            pretrained.load(AutoModelForSequenceClassification, dtype).score.weight.detach().clone()
        )
    critic = build_actor(pretrained, dtype, policy.settings, new_head=True)
    value_head = critic.add_value_head()
    if score_weight is not None:
        settings = ScorerSettings(**pretrained.settings.get("scorer", {}))
        with torch.no_grad():
            value_head.weight.copy_(settings.gain * score_weight)
            value_head.bias.fill_(settings.bias)
    return critic
