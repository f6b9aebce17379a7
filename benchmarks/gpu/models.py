"""Randomly initialised Llamas in the shapes of real ones, and prompts for them. Nothing is downloaded."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

# vocabulary, width, MLP width, layers, heads, KV heads, tied embeddings
SHAPES = {
    "tiny": (512, 64, 128, 2, 4, 2, True),
    "1GB": (16_000, 1024, 4096, 14, 16, 4, False),
    "1B": (128_256, 2048, 8192, 16, 32, 8, True),
    "8B": (128_256, 4096, 14_336, 32, 32, 8, False),
}


def config_of(shape: str) -> Any:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip((*names, "num_key_value_heads", "tie_word_embeddings"), SHAPES[shape], strict=True))
    return transformers.LlamaConfig(
        **sizes, max_position_embeddings=8192, bos_token_id=None, eos_token_id=None
    )


def tokenizer_of(shape: str) -> Any:
    """A word for each id, and no end token: every response has the longest length."""
    core = Tokenizer(WordLevel({f"w{number}": number for number in range(SHAPES[shape][0])}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def save_llama(shape: str, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> str:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
    model.save_pretrained(folder)
    tokenizer_of(shape).save_pretrained(folder)
    return str(folder)


def prompts_of(count: int, tokens: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(f"w{draw.randrange(512)}" for _ in range(tokens)) for _ in range(count)]


def even_share(completions: list[str]) -> list[float]:
    """A reward that costs nothing: the share of even ids."""
    return [
        sum(word[-1] in "02468" for word in text.split()) / max(len(text.split()), 1) for text in completions
    ]
