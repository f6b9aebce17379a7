import weakref

import pytest
import torch
from torch.distributions import Categorical
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf.fast import fused_head
from lit_rlhf.fast.fused_head import fused_logprobs
from lit_rlhf.functional.logprobs import logprobs_from_logits


@pytest.mark.parametrize("keep", [0, 6 * 128, 2**25], ids=["recomputed", "partly", "kept"])
@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("shares", [(1, 0), (0, 1), (1, 0.3)], ids=["logprobs", "entropy", "both"])
def test_the_fused_head_equals_torchs_distribution(keep, temperature, shares, monkeypatch):
    monkeypatch.setattr(fused_head, "KEEP_ELEMENTS", keep)
    monkeypatch.setattr(fused_head, "_BLOCK_ELEMENTS", {"cpu": 1})  # blocks of 128, 128 and 44
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [
        torch.randn(shape, requires_grad=True) for shape in [(6, 4), (300, 4), (300,)]
    ]
    actions, upstream = torch.tensor([0, 127, 128, 255, 256, 299]), torch.randn(6)
    plain = Categorical(logits=(hidden @ weight.T + bias) / temperature)
    expected = (plain.log_prob(actions), plain.entropy())
    fused = fused_logprobs(hidden, weight, bias, actions, temperature)

    def gradients(outputs):
        loss = sum(
            share * (each * upstream).sum() for share, each in zip(shares, outputs, strict=True) if share
        )
        return torch.autograd.grad(loss, inputs)

    assert_close(fused, expected, atol=1e-5, rtol=1e-5)
    assert_close(gradients(fused), gradients(expected), atol=1e-4, rtol=1e-4)


def test_temperature_and_entropy_by_hand():
    logits, action = torch.tensor([[2.0, 1, 0]]), torch.tensor([0])
    # p = (0.86681, 0.11731, 0.01588)
    for scored in (
        logprobs_from_logits(logits, action, 0.5),
        fused_logprobs(logits, torch.eye(3), None, action, 0.5),
    ):
        assert [float(each) for each in scored] == pytest.approx([-0.1429, 0.4411], abs=1e-4)


class LiveBytes(TorchDispatchMode):
    """The most bytes that the results of torch's operations held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.live[id(result)] = result
            self.peak = max(self.peak, sum(each.nbytes for each in self.live.values()))
        return result


def test_scoring_never_holds_half_of_the_logits():
    torch.manual_seed(0)
    hidden, weight, actions = (
        torch.randn(4 * 256, 8),
        torch.randn(32_000, 8),
        torch.randint(32_000, (4 * 256,)),
    )
    with torch.no_grad(), LiveBytes() as memory:
        scored, _ = fused_logprobs(hidden, weight, None, actions, 1.0)
    assert 1e6 < memory.peak < 131e6 / 2
    assert_close(scored, Categorical(logits=hidden @ weight.T).log_prob(actions), atol=1e-5, rtol=1e-6)


def test_the_backward_pass_never_holds_half_of_the_logits_either(monkeypatch):
    monkeypatch.setattr("lit_rlhf.fast.fused_head.KEEP_ELEMENTS", 2**22)
    hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (1024, 32_000))
    monkeypatch.setattr("lit_rlhf.functional.logprobs.BLOCK_ELEMENTS", 2**21)
    actions, peaks, gradients = torch.randint(32_000, (1024,)), [], []
    for scored in (
        lambda: fused_logprobs(hidden, weight, None, actions, 1.0),
        lambda: logprobs_from_logits(hidden @ weight.T, actions, 1.0),
    ):
        with LiveBytes() as memory:
            gradients.append(torch.autograd.grad(sum(scored()).sum(), (hidden, weight)))
        peaks.append(memory.peak)
    # The unfused head, for a model that caps its logits, is budgeted at 12 bytes a logit.
    assert 16e6 < peaks[0] < 131e6 / 2 and 131e6 < peaks[1] < 3 * 131e6
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
