"""Continuous batching, the merged weights and the layers' kernels, against plain transformers and peft."""

import pytest
import torch
from torch.testing import assert_close

from lit_rlhf import GRPOPolicy
from lit_rlhf.fast import kernels, layouts, merging, products, rotation, slots, steps
from lit_rlhf.fast.native import attention, block
from lit_rlhf.fast.native.library import library
from lit_rlhf.models import decode_loop
from lit_rlhf.models.actor import Sampling
from lit_rlhf.models.loading.lora import file_key
from tests import tiny
from tests.models.test_fast_paths import assert_samples_equal_plain
from tests.models.test_parity import plain_logprobs, plain_model

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"]


@pytest.fixture(autouse=True)
def families(monkeypatch):
    sizes = tiny.CONFIGS["llama"] | {"head_dim": 8}
    windows = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    for kind, config in {
        "qwen2": sizes,
        "qwen3": sizes,
        "gemma": sizes,
        "gemma3_text": sizes | windows,
    }.items():
        monkeypatch.setitem(tiny.CONFIGS, kind, config)


def noting(monkeypatch, home, name):
    calls, real = [], getattr(home, name)
    monkeypatch.setattr(home, name, lambda *args: calls.append(args) or real(*args))
    return calls


def passes_of(actor):
    """The shape of each pass's tokens."""
    shapes = []
    actor.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return shapes


@pytest.fixture(params=["C kernels", "no compiler"])
def has_kernels(request, compiler):
    if request.param == "no compiler":
        return compiler("no-such-compiler") is not None
    return library() is not None or pytest.skip("needs a C compiler")


@pytest.mark.parametrize(("shares", "check_every"), [(False, 1), (True, 1), (False, 8)])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2"])
def test_a_response_is_the_same_in_any_number_of_slots(
    kind, shares, check_every, has_kernels, model, actor_at, monkeypatch
):
    monkeypatch.setattr(slots, "MIN_SHARED_KEYS", 0 if shares else 10**9)
    monkeypatch.setattr(slots, "MIN_TIER", 2)
    monkeypatch.setattr(slots, "_PADDING_PER_RUN", 4)
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 12)
    monkeypatch.setattr(decode_loop, "CPU_CHECK_EVERY", check_every)
    shared = noting(monkeypatch, *((attention, "Prompts") if has_kernels else (steps, "_with_log_sum")))
    actor, plain = actor_at(model(kind), max_new_tokens=21), plain_model(model(kind), "llama")
    first, *others = (assert_samples_equal_plain(actor, plain, tiny.prompts(6), 4, n) for n in (None, 7, 1))
    assert all(each.action_lists() == first.action_lists() for each in others)
    # The other models' windows are shorter than a row.
    assert bool(shared) == (shares and kind in ("gpt2", "llama"))


def test_slots_stay_full_while_rows_wait_and_each_prompt_is_read_once(model, actor_at):
    actor = actor_at(model("llama"), max_new_tokens=40)
    prompts, shapes = [actor.encode(text) for text in tiny.prompts(10)], passes_of(actor)
    lengths = actor.sample([each for each in prompts for _ in range(8)], range(80), Sampling(slots=8)).lengths
    decoded = [rows for rows, width in shapes if width == 1]
    assert lengths.max() >= 10 * lengths.min() and max(decoded) == 8
    assert sum(decoded) == (lengths - 1).sum() and len(decoded) <= lengths.sum() / 8 + 40
    assert sum(width for _, width in shapes if width > 1) == sum(len(each.ids) for each in prompts)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_common_families_take_every_fast_path(kind, lora, has_kernels, model, monkeypatch):
    import peft

    monkeypatch.setattr(products, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(merging, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(layouts, "QUERIES_PER_PART", 4)
    folder, plain = model(kind), plain_model(model(kind), "llama")
    if lora:
        folder = tiny.save_adapter("adapter", folder)
        plain = peft.PeftModel.from_pretrained(plain, folder, is_trainable=True).eval()
    (module := GRPOPolicy(folder, lora=lora, max_new_tokens=12)).build()
    actor, copies = module.actor, noting(monkeypatch, merging, "_product")
    assert actor.packer.fits and actor.has_slots and actor.fused_head
    patched = [getattr(each.forward, "func", None) for each in actor.modules()]
    assert patched.count(kernels._gated_mlp) == 2 and patched.count(kernels._rms_norm) >= 5
    assert sum(type(each).__name__ == "FastLora" for each in actor.modules()) == 14 * lora

    blocks, turns = noting(monkeypatch, block.FusedBlock, "_step"), noting(monkeypatch, rotation, "rotated")
    rollout = assert_samples_equal_plain(actor, plain, tiny.prompts(3), samples=3)
    assert (len(blocks) > 10) == (has_kernels and "gemma" not in kind) and bool(turns) == has_kernels
    assert sorted(len(group) for group, _ in copies)[-4:] == [2, 2, 3, 3]
    shapes, rows = passes_of(actor), zip(rollout.prompts, rollout.action_lists(), strict=True)
    scored = actor(rollout, 0.7).logprobs[rollout.loss_mask]
    assert shapes == [(1, sum(len(each.ids) for each in rollout.prompts[::3]) + (rollout.lengths - 1).sum())]
    expected = torch.cat([plain_logprobs(plain, prompt.ids, actions, 0.7) for prompt, actions in rows])
    assert_close(scored, expected, atol=3e-5, rtol=0)
    for each in (scored, expected):
        (each @ torch.linspace(-1, 2, len(each)) / len(each)).backward()
    ours, theirs = (
        {file_key(name).removeprefix("base_model.model."): each.grad for name, each in net.named_parameters()}
        for net in (actor.model, plain)
    )
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("change", ["a hook", "other code"])
def test_a_block_that_computes_something_else_decodes_by_its_own_code(change, model, actor_at, monkeypatch):
    monkeypatch.setattr(merging, "MIN_WEIGHTS", 1)
    actor, plain = actor_at(model("llama")), plain_model(model("llama"), "llama")
    for each in (actor.model, plain):
        mlp = each.model.layers[1].mlp
        if change == "a hook":
            mlp.register_forward_hook(lambda _, __, output: 2 * output)
        else:
            mlp.forward = lambda hidden, own=mlp.forward: 2 * own(hidden)
    assert_samples_equal_plain(actor, plain, tiny.prompts(3), samples=3)


def test_a_model_that_is_not_ours_keeps_its_own_rotation(model, actor_at, monkeypatch):
    actor_at(model("llama"))
    monkeypatch.setattr(rotation, "rotated", None)
    assert plain_model(model("llama"), "llama")(torch.tensor([[1, 4, 5]])).logits.isfinite().all()


def test_a_layer_that_computes_something_else_is_left_alone():
    model = tiny.make_model("llama")
    layer = model.model.layers[0]

    class Clamped(type(layer.mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))

    class CentredRMSNorm(type(layer.input_layernorm)):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    layer.mlp.__class__, layer.input_layernorm.__class__ = Clamped, CentredRMSNorm
    kernels.use_fast_kernels(model)
    parts = (layer.mlp, layer.input_layernorm, layer.post_attention_layernorm)
    assert ["forward" in vars(each) for each in parts] == [False, False, True]


@pytest.mark.skipif(not products.HAS_AVX, reason="needs oneDNN")
def test_with_avx2_alone_and_no_compiler_only_decoding_goes_through_onednn(
    model, actor_at, compiler, monkeypatch
):
    compiler("no-such-compiler")
    monkeypatch.setattr(products, "HAS_AVX512", False)
    monkeypatch.setattr(products, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(products, "onednn_linear", None)
    actor = actor_at(model("llama"))
    prompts = [actor.encode(text) for text in tiny.prompts(8)]
    with torch.profiler.profile() as profile:
        rollout = actor.sample(prompts, range(8), Sampling())
    assert any("_linear_pointwise" in event.key for event in profile.key_averages())
    actor(rollout).logprobs.sum().backward()


def test_fewer_activations_are_saved(model):
    def saved(**options):
        (module := GRPOPolicy(model("llama"), max_new_tokens=40, **options)).build()
        actor, sizes = module.actor, {}
        rollout = actor.teacher_force([actor.encode("the film")] * 4, [" good" * 30] * 4)

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            actor(rollout)
        return sum(sizes.values())

    assert saved() < 0.9 * saved(fast_paths=False)
