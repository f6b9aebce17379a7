"""The architectures with a trait of their own. benchmarks/architectures.py sweeps them all."""

import pytest
import transformers
from torch.testing import assert_close

from lit_rlhf import PPOPolicy, PromptDataModule, SupervisedPolicy, UserError
from tests import tiny
from tests.harness import Gradients, fit, kept_in
from tests.models import agreement
from tests.models.shrinking import tiny_config

_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}
TRAITS = {
    "granite": {"logits_scaling": 2.0},  # no classifier in transformers
    "rembert": {},  # a projection stands before its LM head
    "mamba2": {},
    "lfm2": {},
    "qwen3_moe+router_logits": {"output_router_logits": True, "num_hidden_layers": 2},
    "llama4_text": {},  # its router is a linear layer
    "gemma3": {},  # its tower's layers have the text model's names
    "qwen3_5": {},  # AutoModelForCausalLM would load it under other names
    "mistral3": {},  # AutoModelForCausalLM would not load it
    "phi3+longrope": {"original_max_position_embeddings": 24, "rope_parameters": _LONGROPE},
}


def folder_of(name):
    return agreement.saved(tiny_config(name, **TRAITS[name]), "model")


@pytest.mark.parametrize("name", TRAITS)
def test_it_agrees_with_transformers_and_peft_and_trains_a_reward_model(name, peft):
    if name == "rembert" and transformers.__version__.startswith("5.17."):
        pytest.skip("there its own forward pass is not causal")
    folder = folder_of(name)
    for check in agreement.CHECKS.values():
        check(folder)


def test_a_head_of_our_own_trains_beside_adapters_and_starts_a_critic():
    folder = folder_of("granite")
    agreement.reward_model(folder, lora=True)
    fit(
        PPOPolicy(folder, rewards="reward", critic="reward", max_new_tokens=2),
        PromptDataModule(["ab"], val_size=0),
        max_steps=1,
    )


@pytest.mark.parametrize("name", ["gemma3", "llama4_text"])
def test_default_adapters_leave_towers_and_routers_alone(name):
    module = SupervisedPolicy(folder_of(name), lora=True)
    module.build()
    adapted = [name for name, each in module.named_parameters() if each.requires_grad]
    assert any("q_proj" in each for each in adapted) and not any(
        "vision" in each or "router" in each for each in adapted
    )


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1, "gradient_checkpointing": True}])
def test_a_mixtures_loss_and_gradient_are_transformers_own_with_its_balancing_loss(options):
    config = tiny_config("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, num_hidden_layers=2)
    folder, rows = agreement.saved(config, "model"), [("a", "bcdef"), ("ghijklm", "n"), ("op", "q")]
    data = PromptDataModule([{"prompt": a, "response": b} for a, b in rows], val_size=0)
    run = fit(SupervisedPolicy(folder, **options), data, gradients := Gradients(), max_steps=1)
    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(folder), agreement.plain(folder)
    batch = tokenizer([f"{a}{b}</s>" for a, b in rows], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, (prompt, _) in enumerate(rows):
        labels[row, : len(prompt)] = -100
    output = plain(**batch, labels=labels)
    output.loss.backward()
    assert run.series("train/loss") + run.series("train/balancing_loss") == pytest.approx(
        [output.loss.item(), output.aux_loss.item()]
    )
    expected = {f"actor.model.{name}": each.grad for name, each in plain.named_parameters()}
    assert_close(gradients.steps[0], expected, atol=1e-5, rtol=1e-4)


def test_a_balancing_loss_is_refused_where_there_is_none(model):
    with pytest.raises(UserError, match="no balancing loss for LlamaForCausalLM"):
        SupervisedPolicy(model("llama"), router_aux_loss_coef=0.1).build()


LORA = {
    "dora": {"use_dora": True, "use_rslora": True},
    "saved modules": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    "tokens": {"trainable_token_indices": [5, 6]},
    "patterns": {
        "rank_pattern": {"q_proj": 3},
        "alpha_pattern": {"v_proj": 5},
        "exclude_modules": ["up_proj"],
    },
    "layers": {"layers_to_transform": [1], "target_modules": ["q_proj"]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "init_lora_weights": "gaussian"},
    "tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "experts": {"target_parameters": ["experts.down_proj"]},
}


@pytest.mark.parametrize("name", LORA)
def test_an_option_of_loraconfig_agrees_with_peft_and_trains_and_resumes(name, peft):
    options = {"num_hidden_layers": 2, "tie_word_embeddings": name in ("tied", "tokens")}
    folder = agreement.saved(tiny_config("mixtral" if name == "experts" else "llama", **options), "model")
    agreement.with_lora(folder, peft.LoraConfig(**LORA[name]))

    def trained(steps, *callbacks, **options):
        module = PPOPolicy(folder, lora=LORA[name], rewards=tiny.noise, max_new_tokens=3, lr=0.01, epochs=1)
        return module, fit(
            module, PromptDataModule(agreement.PROMPTS, val_size=0), *callbacks, max_steps=steps, **options
        )

    module, whole = trained(3)
    assert abs(whole.series("train/kl")[0]) < 1e-4 < abs(whole.series("train/kl")[2])
    rollout = module.actor.teacher_force([module.actor.encode("ab")], ["c"])
    expected = agreement.logprobs(agreement.plain(folder), rollout.prompts[0].ids, rollout.action_lists()[0])
    assert_close(module.reference(rollout).logprobs[0], expected)
    trained(2, kept_in("run"))
    assert_close(trained(3, ckpt_path="run/last.ckpt")[0].state_dict(), module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "option",
    [{"bias": "all"}, {"layer_replication": [[0, 1]]}, {"init_lora_weights": "pissa"}, {"use_qalora": True}],
)
def test_the_other_options_are_refused_by_name(option, peft):
    for lora in (option, peft.LoraConfig(**option)):
        with pytest.raises(UserError, match=next(iter(option))):
            SupervisedPolicy("any", lora=lora)
