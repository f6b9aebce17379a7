import pytest
import torch
import transformers
from torch.testing import assert_close

from lit_rlhf.models.loading.pretrained import open_pretrained
from lit_rlhf.models.loading.sources import Sources
from lit_rlhf.models.scorer import load_scorer
from tests import tiny

CLASSIFIER = "AutoModelForSequenceClassification"


def scorer_at(folder):
    return load_scorer(open_pretrained(Sources().resolve(folder)))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bert", "bart"])
def test_scores_and_gradients_equal_plain_transformers(kind, model):
    folder = model(kind, CLASSIFIER, num_labels=1)
    scorer, plain = scorer_at(folder), getattr(transformers, CLASSIFIER).from_pretrained(folder)
    labels = tiny.labels(30)
    rows = [
        row
        for group, each in enumerate(labels)
        for row in scorer.encode(each["prompt"], each["responses"], group)
    ]
    texts = [(each["prompt"], response) for each in labels for response in each["responses"]]
    inputs = [
        scorer.tokenizer(*(text if kind in ("bert", "bart") else ["".join(text)]), return_tensors="pt")
        for text in texts
    ]
    scores, expected = scorer(rows), torch.cat([plain(**each).logits for each in inputs])
    assert_close(scores, expected, atol=1e-5, rtol=0)
    scores.square().mean().backward()
    expected.square().mean().backward()
    gradients = [{name: each.grad for name, each in net.named_parameters()} for net in (scorer.model, plain)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_truncation_takes_from_the_prompt_first_and_alike_for_all_responses(model):
    scorer = scorer_at(model("gpt2", CLASSIFIER, num_labels=1)).reading(None, 8)
    prompt = " ".join(["very"] * 15) + " the film was a plot"
    first, second, short = scorer.encode(prompt, [" good good good", " bad bad bad", " so"])
    assert (first.ids, second.ids, short.ids) == (
        (6, 7, 8, 9, 11, 4, 4, 4),
        (6, 7, 8, 9, 11, 5, 5, 5),
        (6, 7, 8, 9, 11, 14),
    )
    assert first.prompt_cut and not first.response_cut

    (long,) = scorer.encode(prompt, [" good" + " bad" * 20])
    assert long.ids == (4, *[5] * 7) and long.response_cut
