from pathlib import Path

import pytest
import torch

from lit_rlhf import FSDP2Strategy, SupervisedPolicy
from lit_rlhf.callbacks import GradientCheck
from tests.callbacks.steering import data, policy
from tests.harness import Job, fit


class Planted(SupervisedPolicy):
    """One weight is unused, one is multiplied by 0, one is frozen, and one learns in its last shard alone."""

    def _build(self, open_part, dtype):
        super()._build(open_part, dtype)
        norm = self.actor.model.transformer.ln_f
        for name in ("unused", "muted", "frozen", "lopsided"):
            norm.register_parameter(name, torch.nn.Parameter(torch.ones(4), requires_grad=name != "frozen"))
        norm.register_forward_hook(lambda norm, _, out: out + 0 * norm.muted.sum() + norm.lopsided[-1])


def check_planted(folder, sharded):
    options = {"strategy": FSDP2Strategy(), "devices": 2} if sharded else {}
    module = Planted(folder)
    fit(module, data(val=0), check := GradientCheck(), max_steps=2, **options)
    found = [[name.rpartition(".")[2] for name in names] for names in (check.missing, check.zero)]
    Path(f"found{module.global_rank}").write_text(repr(found))


@pytest.mark.parametrize("sharded", [False, True])
def test_it_names_what_is_missing_or_zero(sharded, model, caplog):
    if sharded:
        Job(check_planted, model(), True, ranks=2).succeed()
    else:
        check_planted(model(), False)
        assert "missing  actor.model.transformer.ln_f.unused" in caplog.text
    assert Path("found0").read_text() == "[['unused'], ['muted']]"


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda completions, **_: [len(text) for text in completions],
            "all 28 trainable parameters",
        ),  # 2 × 12 + 4
        (lambda completions, **_: [1.0] * len(completions), "no update was made"),
    ],
)
def test_it_says_when_all_is_well_or_nothing_was_learned(reward, message, model, caplog):
    caplog.set_level("INFO", "lit_rlhf")
    fit(
        policy(model(), "SCSTPolicy", rewards=[reward], kl_coef=0),
        data(),
        GradientCheck(steps=1),
        max_steps=2,
    )
    assert caplog.text.count(message) == 1
