"""Small chat templates with the traits of real ones, rows for them, and the check of a row against its template."""

from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lit_rlhf.data.reading import read_examples
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.dialects import in_dialect
from tests import tiny

TAGS = [
    "<|turn|>",
    "<|end|>",
    "<|channel|>",
    "<|message|>",
    "<|return|>",
    "<|call|>",
    "<|user|>",
    "<|assistant|>",
]
TAGS += ["<|system|>", "<|tool|>", "<|ans|>", "<|/ans|>"]
_OPEN = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_SCHEMAS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + _OPEN,
    "tools": _SCHEMAS
    + "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    + _CALLS
    + "<|end|>\n{% endfor %}"
    + _OPEN,
    # It opens a think block to generate, renders reasoning_content, and keeps only the last turn's reasoning.
    "thinking": "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}{% set inline = m.content.rpartition('</think>')[0] %}"
    "<think>\n{{ m.reasoning_content or inline.replace('<think>', '').strip() }}\n</think>\n\n{% endif %}"
    "{{ m.content.rpartition('</think>')[2].lstrip() }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}",
    "stripping": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content.rpartition('</think>')[2] }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}",
    "channels": "{% for m in messages %}<|turn|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}"
    "<|end|>{% elif m.tool_calls %}<|channel|>call<|message|>{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}"
    "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|turn|>assistant"
    "{% endif %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
    # A turn ends only where the next begins.
    "unclosed": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "trailing": "{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
    # The last message carries the system prompt, so the earlier turns change once an answer follows.
    "moving": "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
    "{% if loop.last and m.role == 'user' %}Be brief. {% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "High water",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}},
    },
}
CALL = assistant(
    "",
    tool_calls=[
        {"type": "function", "id": "call12345", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
    ],
)
RESULT = {"role": "tool", "content": "06:10", "name": "tide", "tool_call_id": "call12345"}
DUCKS, TIDES = user("Legs on 3 ducks?"), user("High water?")
_TURNS = [
    {"role": "system", "content": "Mind it."},
    DUCKS,
    assistant("Six."),
    user("Ducks four?"),
    assistant("Eight."),
]
ROWS = {
    "plain": {"messages": [DUCKS, assistant("Six.")]},
    "inline reasoning": {"messages": [DUCKS, assistant("<think>\nTwo each.\n</think>\n\nSix.")]},
    "reasoning": {"messages": [DUCKS, assistant("Six.", reasoning_content="Two each.")]},
    "thinking off": {
        "messages": [DUCKS, assistant("Six.")],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "call": {"messages": [TIDES, CALL], "tools": [TIDE]},
    "result": {"messages": [TIDES, CALL, RESULT, assistant("Ten past six.")], "tools": [TIDE]},
    "result, all turns": {"messages": [TIDES, CALL, RESULT, assistant("Ten past six.")], "tools": [TIDE]},
    "turns": {"messages": _TURNS},
    "turns, all turns": {"messages": _TURNS},
}


def byte_tokenizer(template, tags=TAGS):
    """A token a byte, but for two line breaks, which merge across the end of a prompt as in real tokenizers."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(tags, special_tokens=True)
    return tokenizer


def save_model(folder, template, **overrides):
    tokenizer = byte_tokenizer(TEMPLATES.get(template, template))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    return tiny.save_model(folder, "llama", tokenizer=tokenizer, **sizes | overrides)


def actor_for(template, tags=TAGS, **settings):
    tokenizer = byte_tokenizer(TEMPLATES.get(template, template), tags)
    model = tiny.make_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384)
    return CausalActor(
        model, tokenizer, ActorSettings(**{"max_prompt_tokens": 8192, "max_new_tokens": 512} | settings)
    )


def tokens_of(actor, row, all_turns=False):
    """A row's ids, and which of them SFT trains."""
    (example,) = read_examples([row], need_response=True).records
    actor.targets.all_turns = all_turns
    actor.check([example.prompt], [example.response])
    rollout = actor.teacher_force([actor.encode(example.prompt)], [example.response])
    prompt = rollout.prompts[0].ids
    return [*prompt, *rollout.action_lists()[0]], [False] * len(prompt) + rollout.loss_mask[0].tolist()


def marked(actor, row, all_turns=False):
    """Its text, with what is trained in ⟦⟧."""
    runs = groupby(zip(*tokens_of(actor, row, all_turns), strict=True), key=lambda pair: pair[1])
    return "".join(
        ("⟦{}⟧" if trained else "{}").format(actor.tokenizer.decode([n for n, _ in run]))
        for trained, run in runs
    )


def verified(actor, row, all_turns=False):
    """`marked`, once it is seen to be the template's own rendering, with the assistant's words alone trained."""
    tokenizer, (ids, trained) = actor.tokenizer, tokens_of(actor, row, all_turns)
    turns = in_dialect(row["messages"], tokenizer.chat_template)
    options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    whole, text = (
        tokenizer.apply_chat_template(turns, **options)["input_ids"],
        marked(actor, row, all_turns),
    )
    assert trained[-1] and ids[-1] in actor.end_tokens, f"it never stops: {text}"
    is_cut = (
        ids == whole[: len(ids)] and not tokenizer.decode(whole[len(ids) :], skip_special_tokens=True).strip()
    )
    assert is_cut or ids[:-1] == whole, f"it is not the rendering: {text}"
    learned = tokenizer.decode([token for token, wanted in zip(ids, trained, strict=True) if wanted])
    for turn in row["messages"]:
        words = "Leith" if "tool_calls" in turn else turn["content"].rpartition("\n")[2]
        wanted = turn["role"] == "assistant" and (all_turns or turn is row["messages"][-1])
        assert (words in learned) == wanted, f"{words} is {'not ' * wanted}trained: {text}"
    return text
