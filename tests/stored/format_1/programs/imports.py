"""Every import that the release's docs show, and the records that its public list names."""

from lit_rlhf.models.fast.packing import padded_inputs
from lit_rlhf.types import Controls, Evaluation, Report, Rollout, Sample

from lit_rlhf import FSDP2Strategy, PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.callbacks import Console, ReportCallback, RunFolder, TensorBoard, Wandb
from lit_rlhf.callbacks.base import ReportCallback as ByItsFile
from lit_rlhf.functional.logprobs import logprobs_from_logits
from lit_rlhf.functional.sampling import choose, seeded_uniforms
from lit_rlhf.models.actor import Actor
from lit_rlhf.records import Prompt
from lit_rlhf.rewards import Length, Reward, Similarity, summarize, text_figures
from lit_rlhf.rewards.builtin import BuiltIn

IMPORTED = [
    *(
        FSDP2Strategy,
        PPOPolicy,
        PromptDataModule,
        SCSTPolicy,
        UserError,
        Console,
        RunFolder,
        TensorBoard,
        Wandb,
    ),
    *(
        logprobs_from_logits,
        choose,
        seeded_uniforms,
        Actor,
        padded_inputs,
        Prompt,
        BuiltIn,
        Rollout,
        Evaluation,
    ),
    *(Length, Reward, Similarity, summarize, text_figures, Controls, Report, Sample),
]
RESULT = {"imported": len(IMPORTED), "same class": float(ByItsFile is ReportCallback)}
