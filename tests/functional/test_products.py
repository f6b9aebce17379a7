import pytest
import torch
from torch.nn import functional

from lit_rlhf.fast import products
from lit_rlhf.fast.native.library import library

pytestmark = pytest.mark.skipif(not products.HAS_AVX, reason="needs AVX2")


@pytest.fixture(autouse=True, params=["oneDNN", "C"])
def kernel(request, monkeypatch):
    """Either runs on any CPU with AVX2, although each is the faster only on some."""
    if request.param == "C" and library() is None:
        pytest.skip("needs a C compiler with OpenMP")
    monkeypatch.setattr(products, "HAS_AVX512", request.param == "oneDNN")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_linear_equals_torch_in_double_precision(transposed, with_bias, frozen):
    torch.manual_seed(0)
    stored = torch.randn((288, 320) if transposed else (320, 288))
    leaves = [torch.randn(5, 3, 288), stored, *([torch.randn(320)] if with_bias else [])]
    upstream = torch.randn(3, 5, 320)

    def run(linear, dtype):
        inputs, weight, *bias = own = [leaf.to(dtype, copy=True).requires_grad_() for leaf in leaves]
        weight.requires_grad_(not frozen)
        output = linear(inputs.transpose(0, 1), weight.T if transposed else weight, *bias)
        (output * upstream).sum().backward()
        return output, [leaf.grad for leaf in own]

    fast, plain = run(products.linear, torch.float32), run(functional.linear, torch.float64)
    assert type(fast[0].grad_fn).__name__ == "_LinearBackward"
    torch.testing.assert_close(fast, plain, check_dtype=False, atol=1e-4, rtol=1e-5)


def test_strided_operands():
    torch.manual_seed(0)
    left, right = torch.randn(600, 20).T[:, ::2], torch.randn(700, 640)[100:400, ::2]
    expected = left.double() @ right.double()
    torch.testing.assert_close(products.product(left, right).double(), expected, atol=1e-4, rtol=1e-5)


def test_autocast_keeps_its_own_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(torch.ones(16, 300), torch.ones(320, 300)).dtype == torch.bfloat16
