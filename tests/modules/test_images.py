"""Whole runs on prompts with images."""

import json
import re
from pathlib import Path

import openai
import pytest
import torch
import transformers
from PIL import Image

import lit_rlhf
from lit_rlhf import GRPOPolicy, LabelDataModule, PromptDataModule, UserError
from lit_rlhf.models.vision import Vision
from lit_rlhf.records import Evaluation, Report, Sample
from lit_rlhf.records.images import Picture
from lit_rlhf.rewards import LLMJudge
from lit_rlhf.training.progress import Progress
from tests import pictures, tiny
from tests.harness import fit, read_rows, run_cli, write_rows
from tests.models.test_vision import ONE, Plain
from tests.pictures import encoded, picture

COLOURS = {"good": "white", "bad": "black"}


def coloured(count):
    """The same question for every picture, so only the picture tells the answer."""
    rows = [
        (answer, Image.new("RGB", (16 + n, 16), COLOURS[answer])) for n in range(count) for answer in COLOURS
    ]
    return [{"prompt": "the film was", "image": image} for _, image in rows]


def names_the_colour(final_answers, image):
    return [
        float(text.split()[:1] == ["good" if each.getpixel((0, 0))[0] else "bad"])
        for text, each in zip(final_answers, image, strict=True)
    ]


def test_grpo_learns_what_only_the_picture_tells(seeing):
    policy = GRPOPolicy(
        seeing("llava"), rewards=names_the_colour, lr=0.01, max_new_tokens=1, num_samples=32, eval_samples=8
    )
    before, *_, after = fit(
        policy, PromptDataModule(coloured(10), batch_size=4, val_size=4), max_steps=50
    ).series("val/reward")
    assert before < 0.3 and after > 0.9


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "name", ["SupervisedPolicy", "DPOPolicy", "KTOPolicy", "GRPOPolicy", "PPOPolicy", "DistillPolicy"]
)
def test_each_image_is_encoded_once_and_the_tower_stays_as_it_is(name, lora, seeing, monkeypatch):
    encodings, encode = [], Vision._encode
    monkeypatch.setattr(
        Vision, "_encode", lambda *arguments: encodings.append(arguments[2]) or encode(*arguments)
    )
    options = {
        "GRPOPolicy": {"rewards": tiny.noise, "kl_coef": 0.1},
        "PPOPolicy": {"rewards": tiny.noise},
        "DistillPolicy": {"teacher": seeing("llava", 1)},
    }.get(name, {})
    module = getattr(lit_rlhf, name)(
        seeing("llava"), lora=lora, lr=0.01, max_new_tokens=4, optimizer_args={"weight_decay": 0.1}, **options
    )
    kind, rows = (
        (LabelDataModule, tiny.labels(10))
        if name in tiny.ON_LABELS
        else (PromptDataModule, tiny.demonstrations(10))
    )
    fit(module, kind(pictures.with_images(rows), batch_size=4, val_size=2), max_steps=3)
    assert len(set(encodings)) == 5 and len(encodings) == (10 if name == "DistillPolicy" else 5)

    module.save_pretrained("tuned", merge=lora)
    tuned, start = (Plain(each).model.state_dict() for each in ("tuned", seeing("llava")))
    moved = {key for key in start if not torch.equal(start[key], tuned[key])}
    assert moved and all("language_model" in key or "lm_head" in key for key in moved)


def test_from_the_command_line_to_the_report_the_export_and_generate(seeing, capsys):
    Path("data").mkdir()
    file = write_rows("data/rows.jsonl", pictures.with_images(tiny.prompts(15), "data"))
    options = {"do_image_splitting": False}
    run_cli(
        *("fit", "--module", "GRPOPolicy", "--run_dir", "run", "--data.path", file, "--trainer.max_steps", 2),
        *(
            "--model.pretrained",
            seeing("idefics3"),
            "--model.rewards",
            "tests.tiny.noise",
            "--model.lr",
            0.01,
        ),
        *("--model.max_new_tokens", 4, "--model.processor_kwargs", json.dumps(options)),
    )
    thumbnails = re.findall(r'<img class="thumbnail"[^>]* src="([^"]+)"', Path("run/report.html").read_text())
    assert thumbnails and all(Picture.at(each).size[0] == 24 for each in thumbnails)

    model = transformers.AutoModelForImageTextToText.from_pretrained("run/export")
    processor = transformers.AutoProcessor.from_pretrained("run/export")
    asked = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(ONE, **asked, processor_kwargs=options)
    written = model.generate(**inputs, max_new_tokens=4, suppress_tokens=[pictures.IMAGE_ID])
    expected = processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    picture(0).save("one.png")
    capsys.readouterr()
    run_cli("generate", "--model", "run/best.ckpt", "--prompt", "the film", "--image", "one.png", "--greedy")
    assert capsys.readouterr().out.strip() == expected
    rows = write_rows("rows.jsonl", [{"prompt": "the film", "image": "one.png"}])
    run_cli("generate", "--model", "run", "--input", rows, "--output", "answers.jsonl", "--greedy")
    (row,) = read_rows("answers.jsonl")
    assert (row["image"], row["response"].strip()) == (str(Path("one.png").absolute()), expected)


def test_an_agent_sends_images_as_data_urls_and_trains_on_their_tokens(seeing):
    refusals, rollouts = [], []

    def agent(base_url, api_key, prompt, image):
        ask = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0).chat.completions.create
        for url in (str(Path("0.png").absolute()), "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError) as error:
                ask(
                    model="m",
                    messages=[
                        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
                    ],
                )
            refusals.append(error.value.code)
        messages = list(prompt)
        for content in ("so", [{"type": "image_url", "image_url": {"url": image}}], None):
            messages += [
                ask(model="m", messages=messages).choices[0].message,
                {"role": "user", "content": content},
            ]
        return len(str(messages)) % 7

    policy = GRPOPolicy(seeing("qwen2_vl"), agent=agent, max_new_tokens=3, num_samples=2, lr=0.0)
    record = policy.record_rollout
    policy.record_rollout = lambda batch, rollout: rollouts.append(rollout) or record(batch, rollout)
    picture(0).save("0.png")
    fit(policy, PromptDataModule([{"prompt": "the film", "image": "0.png"}], val_size=0), max_steps=1)
    (rollout,) = rollouts
    assert refusals.count("invalid_image_url") == refusals.count("invalid_image") == 2
    # The second call continues the first. The third brings an image, and so starts a row.
    assert [list(map(int, each.ids)).count(pictures.IMAGE_ID) for each in rollout.prompts] == [6, 12] * 2
    plain = Plain(seeing("qwen2_vl")).logprobs(ONE, rollout.actions[0, :1].tolist())
    torch.testing.assert_close(rollout.sampler_logprobs[0, :1], plain, atol=5e-5, rtol=0)
    gap = (rollout.sampler_logprobs - rollout.old_logprobs) * rollout.loss_mask
    assert gap.abs().max() < 5e-5


def test_a_step_that_is_saved_before_its_report_stores_each_picture_once_and_gets_all_back():
    images = [Picture.of(encoded(picture(index))) for index in range(2)]
    samples = [
        Sample(group, [{"role": "user", "content": "w1", "images": [image]}], "w2", 1.0, {}, {"image": image})
        for group, image in enumerate(images)
        for _ in range(4)
    ]
    report = Report(3)
    report.samples, report.validation = samples, Evaluation({"score": 1.0}, samples[::-1])
    state = Progress(report=report, notified_callbacks=[]).state_dict()
    assert [state["unreported"].count(each.data_url()) for each in images] == [1, 1]
    (resumed := Progress()).load_state_dict(state)
    assert resumed.report == report


def test_a_judge_is_shown_the_images():
    image = Picture.of(encoded(picture(0)))
    judge = LLMJudge(rubric="Right.", url="http://127.0.0.1:9/v1", model="m")
    _, question = judge._messages([{"role": "user", "content": "What?", "images": [image]}], "Noise.", None)
    assert (
        Picture.at(question["content"][0]["image_url"]["url"]) == image
        and "Noise." in question["content"][1]["text"]
    )


def test_what_would_not_see_the_image_is_refused_before_the_first_step(seeing, model):
    rows = pictures.with_images(tiny.prompts(4))
    scorer = model("bert", "AutoModelForSequenceClassification", num_labels=1)
    for options, message in [
        ({"pretrained": model()}, "images are not supported for gpt2"),
        ({"rewards": scorer}, "which a reward model would not see"),
        ({"sampler": {"vllm": "http://127.0.0.1:9"}}, "cannot go to a vLLM server"),
    ]:
        policy = GRPOPolicy(**{"pretrained": seeing("llava"), "rewards": tiny.noise} | options)
        with pytest.raises(UserError, match=f"item 1.*{message}"):
            fit(policy, PromptDataModule(rows, val_size=0), max_steps=1)
    with pytest.raises(UserError, match="has images, which `label` can neither show nor store"):
        run_cli(
            "label",
            "--model",
            seeing("llava"),
            "--input",
            write_rows("rows.jsonl", rows),
            "--output",
            "l.jsonl",
        )
