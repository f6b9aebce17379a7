"""What is good: built-in rewards, and `Reward`, which gives any callable a name, a weight and a direction."""

from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.compared import Bleu, EditRate, Rouge
from lit_rlhf.rewards.fluency import CausalFluency, MaskedFluency
from lit_rlhf.rewards.learned import Classifier, LearnedReward
from lit_rlhf.rewards.length import CompressionRatio, Length
from lit_rlhf.rewards.matching import Matches
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.similarity import Similarity
from lit_rlhf.rewards.statistics import Estimate, summarize, text_figures
from lit_rlhf.rewards.wording import BannedWords, Distinct, RequiredWords

__all__ = [
    "BannedWords",
    "Bleu",
    "BuiltIn",
    "CausalFluency",
    "Classifier",
    "CompressionRatio",
    "Distinct",
    "EditRate",
    "Estimate",
    "LearnedReward",
    "Length",
    "MaskedFluency",
    "Matches",
    "RequiredWords",
    "Reward",
    "Rouge",
    "Similarity",
    "summarize",
    "text_figures",
]
