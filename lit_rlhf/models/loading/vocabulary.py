"""Added tokens: giving them rows in the embeddings, and finding an end-of-turn token that LoRA cannot teach."""

from typing import Any

import torch
from torch.nn.functional import cosine_similarity

from lit_rlhf.common import require
from lit_rlhf.models.loading.lora import Adapter
from lit_rlhf.models.text import embedding_rows


def rows_for(tokenizer: Any, config: Any, name: str) -> int:
    """The rows that a tokenizer needs. Only added tokens may lie beyond the model's own."""
    rows, ids = config.get_text_config().vocab_size, set(tokenizer.get_vocab().values())
    require(
        {number for number in ids if number >= rows} <= tokenizer.added_tokens_decoder.keys(),
        f"The tokenizer has {len(tokenizer):,} tokens, but {name} embeds only {rows:,}. Pass the model's own, with "
        "any further tokens from add_tokens.",
    )
    return max(ids) + 1


def rows_needed(model: Any, adapter: Adapter) -> int:
    """By an adapter that was trained with added tokens."""
    table = model.get_input_embeddings()
    name = next(path for path, each in model.named_modules() if each is table).rpartition(".")[2]
    rows = [0]
    for key, tensor in adapter.weights.items():
        if f".{name}." in f".{key}" and (key.endswith("lora_embedding_A") or "lora_" not in key):
            rows.append(tensor.shape[1] if "lora_" in key else len(tensor))
    tokens = adapter.config.get("trainable_token_indices") or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    return max(*rows, *(number + 1 for each in lists for number in each), 0)


@torch.no_grad()
def grow_embeddings(model: Any, rows: int) -> list[int]:
    """New rows start at the mean of the old ones (Hewitt 2021), the same in every copy. Returns their ids."""
    if rows <= (before := embedding_rows(model)):
        return []
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for tensor in table.parameters():
            tensor[before:] = tensor[:before].mean(0, dtype=torch.float32)
    return list(range(before, rows))


@torch.no_grad()
def is_untrained(head: torch.Tensor, token: int) -> bool:
    """Whether a row of an LM head [V, H] is as pretraining leaves a token that it never sees.

    That is tiny, at the mean, or all but equal to other such rows. No hidden state can then single it out.
    """
    row, some = head[token].float(), head[:: max(len(head) // 4096, 1)].float()
    spread = (some - some.mean(0)).norm(dim=1).median()
    if min(row.norm(), (row - some.mean(0)).norm()) < 0.3 * spread:
        return True
    twins = sum(int((cosine_similarity(part.float(), row[None]) > 0.98).sum()) for part in head.split(8192))
    return twins > 1
