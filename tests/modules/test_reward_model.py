import statistics

import pytest
import torch
import transformers
from torch import tensor

from lit_rlhf import LabelDataModule, PPOPolicy, PromptDataModule, RewardModel, SCSTPolicy, UserError
from lit_rlhf.models.scorer import Encoded
from lit_rlhf.records import Label
from lit_rlhf.rewards.labels import EncodedLabel, label_metrics, label_scale
from tests import tiny
from tests.harness import fit, kept_in


def encoded(responses, **judgement):
    return EncodedLabel(
        Label("p", tuple(responses), **judgement), [Encoded(tuple(text.encode())) for text in responses]
    )


@pytest.mark.parametrize(
    ("responses", "judgement", "rewards", "loss"),
    [
        ("abcd", {"best": 0}, [2, 1, 0, 0], 0.49381),
        ("ab", {"ranks": (0, 1)}, [1, 0], 0.31326),
        ("abc", {"ranks": (1, 0, 1)}, [0, 1, 1], (0.31326 + 0.69315) / 2),  # the tie is no pair
        ("aab", {"best": 0}, [1, 1, 0], 0.31326),  # nor are two identical responses
        ("a", {"score": 3.0}, [1], 4),
        ("ab", {"difference": 1.0}, [1, 4], 4),
    ],
)
def test_losses(responses, judgement, rewards, loss):
    assert float(encoded(responses, **judgement).loss(tensor(rewards).float())) == pytest.approx(
        loss, abs=1e-5
    )


def test_accuracy_stands_beside_what_length_alone_scores():
    labels = [
        encoded(["long", "x"], best=0),
        encoded(["x", "long"], best=0),
        encoded(["a", "b"], best=1),
        encoded(["xx", "y"], best=0),
    ]
    metrics = label_metrics(labels, [tensor([1.0, 0])] * 4)
    assert (metrics["accuracy"], metrics["length_accuracy"]) == (0.75, 0.625)
    assert metrics["calibration_error"] == pytest.approx(0.75 - 0.73106, abs=1e-5)  # σ(1) against 3 in 4


def test_correlations_equal_the_standard_librarys():
    scores, rewards = [1.0, 2, 3, 4], [0.1, 0.5, 0.2, 3.0]
    metrics = label_metrics(
        [encoded("a", score=each) for each in scores], [tensor([each]) for each in rewards]
    )
    assert metrics["pearson"] == pytest.approx(statistics.correlation(scores, rewards), abs=1e-6)
    assert metrics["spearman"] == pytest.approx(0.8, abs=1e-4)  # 1 − 6 × 2 / (4 × 15)


def test_the_labels_scale():
    assert label_scale([Label("p", ("a",), score=each) for each in (1.0, 5.0)]) == (3, 2)
    assert label_scale([Label("p", ("a", "b"), difference=each) for each in (2.0, 6.0)]) == (2, 1)


def relabelled(kind):
    for row in tiny.labels(120):
        good, other = row["responses"][row["best"]], row["responses"][row["best"] - 1]
        yield from {
            "best": [row],
            "ranking": [
                {
                    "prompt": row["prompt"],
                    "responses": row["responses"],
                    "ranks": [int(each != good) for each in row["responses"]],
                }
            ],
            "rating": [
                {"prompt": row["prompt"], "response": text, "score": score}
                for text, score in ((good, 5), (other, 2))
            ],
            "comparison": [
                {"prompt": row["prompt"], "responses": pair, "difference": gap}
                for pair, gap in (([good, other], -2), ([other, good], 2))
            ],
        }[kind]


@pytest.mark.parametrize("backbone", ["bert", "gpt2"])
@pytest.mark.parametrize("kind", ["best", "ranking", "rating", "comparison"])
def test_it_learns_each_kind_of_label(kind, backbone, model):
    # A rating shows one response, with no other to set it against, and the encoder is slow to learn from that.
    batch_size, steps = (32, 140) if (kind, backbone) == ("rating", "bert") else (16, 60)
    run = fit(
        RewardModel(model(backbone), lr=0.003 if backbone == "bert" else 0.01, normalize_samples=32),
        LabelDataModule(list(relabelled(kind)), batch_size=batch_size),
        max_steps=steps,
    )
    series = run.series("val/accuracy" if kind in ("best", "ranking") else "val/pearson")
    assert series[0] < 0.8 and series[-1] > 0.9


def test_each_label_is_used_once_an_epoch_as_the_rate_falls_to_zero(model):
    run = fit(
        RewardModel(model("bert"), lr=0.6e-3),
        LabelDataModule(tiny.labels(30), batch_size=4, num_train=10),
        max_epochs=2,
    )
    assert run.series("train/labels") == [4, 4, 2] * 2
    assert run.series("train/lr") == pytest.approx([6e-4, 5e-4, 4e-4, 3e-4, 2e-4, 1e-4])


@pytest.mark.parametrize(
    ("min_steps", "limits", "steps"),
    [(7, {"max_epochs": 1}, 9), (3, {"max_epochs": 2}, 6), (7, {"max_epochs": 1, "max_steps": 4}, 4)],
)
def test_min_steps_gives_a_small_set_more_epochs(min_steps, limits, steps, model):
    def run(*callbacks, **options):
        module = RewardModel(model("bert"), min_steps=min_steps, lr=0.01, normalize=False)
        data = LabelDataModule(tiny.labels(12), batch_size=4, val_size=0)
        return fit(module, data, *callbacks, **limits, **options)

    whole = run(kept_in("run", keep_every=1))
    assert whole.series("train/lr") == pytest.approx([0.01 * (1 - step / steps) for step in range(steps)])
    assert run(ckpt_path=f"run/step_{steps - 2}.ckpt").series("train/loss") == whole.series("train/loss")[-2:]


def test_a_pair_that_truncation_makes_identical_is_dropped_and_counted(model):
    rows = [
        {"prompt": "the", "responses": [" so so so good", " so so so bad"], "best": 0},
        {"prompt": "a very very", "responses": [" good", " bad"], "best": 0},
    ]
    metrics = (
        fit(RewardModel(model(), max_length=3), LabelDataModule(rows, val_size=0), max_steps=1)
        .reports[1]
        .metrics
    )
    counts = [
        metrics[f"train/{name}"]
        for name in ("labels", "dropped_labels", "truncated_prompts", "truncated_responses")
    ]
    assert counts == [1, 1, 2, 2]


def test_training_starts_on_the_labels_scale(model):
    rows = list(relabelled("rating"))[:40]
    module = RewardModel(model("bert"), lr=0, normalize_check=True)
    first, last = (
        report.metrics for report in fit(module, LabelDataModule(rows, val_size=0), max_steps=1).reports
    )
    assert [first["normalize/mean"], first["normalize/std"]] == pytest.approx([3.5, 1.5], abs=1e-4)
    assert [last["normalize/mean"], last["normalize/std"]] == pytest.approx([0, 1], abs=1e-4)


@pytest.mark.parametrize("backbone", ["bert", "gpt2"])
def test_what_users_get_is_normalised_and_loads_in_plain_transformers(backbone, model):
    module = RewardModel(
        model(backbone),
        lr=0.005,
        normalize_policy=model(seed=3),
        normalize_max_new_tokens=4,
        normalize_samples=1024,
    )
    labels = tiny.labels(60)
    fit(module, LabelDataModule(labels, batch_size=8), kept_in("run"), max_steps=12)
    prompts = [row["prompt"] for row in labels] * 12
    fresh = SCSTPolicy(model(seed=3), max_new_tokens=4).generate(prompts, seed=9)
    scores = RewardModel.load_from_checkpoint("run/best.ckpt").score(prompts, fresh)
    assert [statistics.fmean(scores), statistics.pstdev(scores)] == pytest.approx([0, 1], abs=0.15)

    plain = transformers.AutoModelForSequenceClassification.from_pretrained("run/export")
    tokenizer, offset = (
        transformers.AutoTokenizer.from_pretrained("run/export"),
        plain.config.lit_rlhf["scorer"]["bias"],
    )
    assert (offset == 0) == (backbone == "bert")
    for prompt, response, score in list(zip(prompts, fresh, scores, strict=True))[:8]:
        inputs = tokenizer(
            *([[prompt], [response]] if backbone == "bert" else [prompt + response]), return_tensors="pt"
        )
        assert plain(**inputs).logits.item() + offset == pytest.approx(score, abs=1e-5)
    assert RewardModel("run/export").score(prompts[:8], fresh[:8]) == pytest.approx(scores[:8], abs=1e-5)


def test_scores_without_spread_are_an_error_that_says_so():
    constant = tiny.make_model("gpt2", "AutoModelForSequenceClassification", num_labels=1)
    torch.nn.init.zeros_(constant.score.weight)
    constant.save_pretrained("m")
    tiny.make_tokenizer().save_pretrained("m")
    with pytest.raises(UserError, match="standard deviation is 0"):
        fit(RewardModel("m"), LabelDataModule(tiny.labels(9)), max_steps=1)


def test_it_drives_ppo_through_another_tokenizer(model):
    backbone = tiny.save_model("m", "bert", tokenizer=tiny.make_tokenizer("<s> $A </s>", tiny.WORDS[::-1]))
    fit(
        RewardModel(backbone, lr=0.01),
        LabelDataModule(tiny.labels(120), batch_size=16),
        kept_in("judge"),
        max_steps=40,
    )
    policy = PPOPolicy(
        model(),
        rewards=["judge", {"reward": tiny.goodness, "weight": 0}],
        lr=0.01,
        max_new_tokens=3,
        epochs=2,
    )
    prompts = [row["prompt"] for row in tiny.labels(120)]
    series = fit(policy, PromptDataModule(prompts, batch_size=24), max_steps=20).series("val/reward/goodness")
    assert series[-1] > series[0] + 0.2


def test_a_critic_starts_from_a_decoder_reward_model(model):
    judge = RewardModel(model(), lr=0.01)
    fit(judge, LabelDataModule(tiny.labels(20), val_size=0), kept_in("judge"), max_steps=2)
    policy = PPOPolicy(model(), critic="judge")
    policy.build()
    values = policy.critic(
        policy.actor.teacher_force([policy.actor.encode("the film")], [" was good"]), None
    ).values
    assert values[0, -1].item() == pytest.approx(judge.score(["the film"], [" was good"])[0], abs=1e-4)
