"""A tiny config for any architecture, made by shrinking the sizes in its default one."""

import transformers

VOCAB = 272
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size out_hidden_size d_embed",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size dim_ff prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim mamba_headdim "
    "qk_head_dim index_head_dim num_position_embeddings",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim global_head_dim state_size "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size mamba_chunk_size "
    "sliding_window attention_chunk_size hidden_size_per_layer_input block_multiple_of attention_window_size "
    "chunk_size window_size image_size swa_head_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads rotary_dim laurel_rank patch_size "
    "index_n_heads zero_expert_num num_decoder_attention_heads num_encoder_attention_heads mm_tokens_per_image "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth encoder_layers bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    64: "mamba_d_ssm",
    VOCAB: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= {
    "eos_token_id": 2,
    "initializer_range": 0.2,
    "init_std": 0.2,
    "is_decoder": True,
    "use_mamba_kernels": False,
}
SIZES |= {"is_encoder_decoder": False, "forced_eos_token_id": None, "decoder_start_token_id": 1}
SIZES |= {"unpadded_vocab_size": VOCAB, "decoder_vocab_size": VOCAB, "dim_model_base": 32}
_DERIVED = ("model_type", "transformers_version", "_name_or_path", "architectures")


def tiny_config(name, sizes=None, **overrides):
    """`sizes` replace the shrinking. A name may carry a remark, as in "phi3+longrope"."""
    kind = name.partition("+")[0]
    if sizes is not None:
        return transformers.AutoConfig.for_model(kind, **sizes)
    default = transformers.AutoConfig.for_model(kind)
    return transformers.AutoConfig.for_model(
        kind, **_shrunk(default.to_dict()) | _OWN.get(kind, {}) | overrides
    )


def _shrunk(options):
    layers = next(
        (options[name] for name in ("num_hidden_layers", "n_layer", "num_layers") if name in options), None
    )
    shrunk = {}
    for name, value in options.items():
        if name == "per_layer_config":
            continue
        if name.endswith("_config") and isinstance(value, dict):
            shrunk[name] = _shrunk(value) | {key: value[key] for key in ("model_type",) if key in value}
        elif isinstance(value, list) and layers and len(value) == layers > 4:
            # There is a value for each layer, and both kinds must stay.
            other = next((each for each in value if each != value[0]), value[0])
            shrunk[name] = [SIZES.get(name, each) for each in (value[0], other, value[0], other)]
        elif name in SIZES and (
            value is not None or name.endswith(("heads", "token_id", "experts", "per_tok"))
        ):
            shrunk[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            shrunk[name] = VOCAB - 1 - len(shrunk) % 8
        elif name not in _DERIVED:
            shrunk[name] = value
    if "qk_rope_head_dim" in shrunk:
        shrunk.pop("head_dim", None)
    return shrunk


# What shrinking alone gets wrong.
_OWN = {
    "mamba2": {"head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dots1": {"n_shared_experts": 1},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 16, "n_routed_experts": 16},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "n_mamba_heads": 4},
    "moshi": {
        "sliding_window": 3000
    },  # as published, it spans the context. Only its cache would apply a shorter one.
    "xmod": {"default_language": "en_XX"},
}
