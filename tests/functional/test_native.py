"""The C kernels against plain torch in fp64, at each width of vectors, on seeded shapes that fill no vector evenly."""

import random
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from lit_rlhf.fast.layouts import Scoring
from lit_rlhf.fast.native import attention, layers, library, products

pytestmark = pytest.mark.skipif(library.library() is None, reason="needs a C compiler with OpenMP")
# The compiler maps vectors of any width onto this CPU's.
WIDTHS = {16: "-D__AVX512F__", 8: "-U__AVX512F__ -D__AVX2__", 4: "-U__AVX512F__ -U__AVX2__"}


@pytest.fixture(params=WIDTHS)
def rng(request, compiler):
    assert compiler(f"cc {WIDTHS[request.param]}").panel_width() == 2 * request.param
    torch.manual_seed(0)
    return random.Random(request.param)


def assert_same_with_gradients(fast, plain, *inputs):
    results = []
    for function, dtype in ((fast, torch.float32), (plain, torch.float64)):
        own = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*own)
        output.backward(torch.arange(output.numel()).view(output.shape).cos().to(dtype))
        results.append([each.double() for each in (output, *(each.grad for each in own))])
    assert_close(*results, atol=5e-5, rtol=2e-5)


def plain_attention(query, key, value, scoring):
    """[heads, Q, D] over [key heads, K, D], where the queries are those of the last Q keys."""
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    behind = torch.arange(key.shape[1])[-query.shape[1] :, None] - torch.arange(key.shape[1])
    hidden = (behind < 0) | (behind >= (scoring.window or 10**9))
    return (query @ key.mT * scoring.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ value


def test_packed_products(rng):
    for rows in (*range(1, 15), 33, 700):
        depth, width = rng.randint(1, 200), rng.randint(1, 90)
        inputs, weight = (
            torch.randn(rows, depth),
            rng.choice([torch.randn(width, depth), torch.randn(depth, width).T]),
        )
        bias = rng.choice([None, torch.randn(width)])
        linear = products.PackedLinear(weight, bias)
        expected = functional.linear(
            inputs.double(), weight.double(), None if bias is None else bias.double()
        )
        assert_close(linear(inputs).double(), expected, atol=5e-5, rtol=1e-5)
        assert torch.equal(linear(inputs)[-1:], linear(inputs[-1:]))  # a row does not depend on its batch


def test_products_with_any_strides_on_any_number_of_threads(rng, monkeypatch):
    def matrix(rows, columns):
        wide = torch.randn(rows, 2 * columns + 1)
        layouts = wide[:, :columns].contiguous(), wide[:, 1:][:, :columns], wide[:, 1::2]
        return rng.choice([*layouts, torch.randn(columns, rows).T])

    for rows in (*range(1, 20), 101, 333):
        depth, width = rng.choice([rng.randint(1, 40), rng.randint(570, 1300)]), 32 * rng.randint(1, 11)
        left, right, found = matrix(rows, depth), matrix(depth, width), []
        assert products.takes(left, right) and not products.takes(left, right[:, 1:])
        for threads in (1, 2, 7):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            found.append(products.product(left, right))
        assert_close(found[0].double(), left.double() @ right.double(), atol=3e-4, rtol=1e-5)
        assert all(torch.equal(each, found[0]) for each in found)


def test_norms_gates_and_rotations(rng):
    for _ in range(10):
        rows, width = rng.randint(1, 70), rng.randint(1, 70)
        hidden, other, weight = (
            4 * torch.randn(2, rows, width),
            torch.randn(2, rows, width),
            torch.randn(width),
        )
        assert_same_with_gradients(
            lambda x, w: layers.rms_norm(x, w, 1e-3),
            lambda x, w: functional.rms_norm(x, w.shape, w, 1e-3),
            hidden,
            weight,
        )
        hidden[0, 0, 0], hidden[1, 0, 0] = 200, -200
        assert_same_with_gradients(
            lambda g, u: layers.gated(g, u, False), lambda g, u: functional.silu(g) * u, hidden, other
        )
        assert_same_with_gradients(
            lambda g, u: layers.gated(g, u, True),
            lambda g, u: functional.gelu(g, approximate="tanh") * u,
            hidden,
            other,
        )
        cos, sin = torch.randn(2, rng.choice([1, 2]), rows, 2 * width)

        def turned(x, cos=cos, sin=sin):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        assert_same_with_gradients(
            lambda x, c=cos, s=sin: layers.rotated(x, c, s), turned, torch.randn(2, 3, rows, 2 * width)
        )


def packed_case(rng):
    """Two prefixes, each with a few continuations."""
    sequences, tokens = [], 0
    for _ in range(2):
        prefix = list(range(tokens, tokens := tokens + rng.randint(1, 60)))
        for _ in range(rng.randint(1, 3)):
            sequences.append(prefix + list(range(tokens, tokens := tokens + rng.choice([0, 1, 17, 70]))))
    key_heads, group, width = rng.randint(1, 2), rng.randint(1, 3), rng.choice([2, 8, 20, 64])
    inputs = [torch.randn(1, heads, tokens, width) for heads in (key_heads * group, key_heads, key_heads)]
    return sequences, inputs, Scoring(width**-0.5, rng.choice([None, 1, 5, 50]), None)


def test_attention_over_packed_sequences(rng):
    for _ in range(10):
        sequences, inputs, scoring = packed_case(rng)

        def plain(query, key, value, sequences=sequences, scoring=scoring):
            output = torch.zeros_like(query[0])
            for places in sequences:
                output[:, places] = plain_attention(
                    *(each[0][:, places] for each in (query, key, value)), scoring
                )
            return output.transpose(0, 1)[None]

        def fast(*tensors, table=attention.Sequences.of(sequences), scoring=scoring):  # noqa: B008
            return attention.attend_packed(*tensors, scoring, table)

        assert_same_with_gradients(fast, plain, *inputs)


def test_attention_for_one_step(rng):
    for _ in range(20):
        rows, key_heads, group, width = (
            rng.randint(1, 5),
            rng.randint(1, 2),
            rng.randint(1, 14),
            rng.choice([3, 16, 80]),
        )
        query, (key, value) = (
            torch.randn(rows, key_heads * group, 1, width),
            torch.randn(2, rows, key_heads, 1, width),
        )
        cache, places = [*torch.randn(2, 6, key_heads, 20, width)], torch.randint(20, (rows,))
        prompts = attention.Prompts(
            *torch.randn(2, 2, key_heads, 9, width), torch.randint(2, (rows,)), torch.tensor([9, 2])
        )
        prompts, window = rng.choice([(prompts, None), (None, None), (None, 4)])
        scoring, before = Scoring(0.3, window, None), [each.clone() for each in cache]
        found = attention.attend_step(query, key, value, scoring, cache, places, prompts)
        for row, place in enumerate(places.tolist()):
            seen = []
            for index, new in enumerate((key, value)):
                owner = prompts and prompts.owners[row]
                shared = [prompts[index][owner, :, : prompts.lengths[owner]]] if prompts else []
                seen.append(torch.cat([*shared, before[index][row, :, :place], new[row]], 1).double())
                before[index][row, :, place] = new[row, :, 0]
            assert_close(
                found[row, 0].double(),
                plain_attention(query[row].double(), *seen, scoring)[:, 0],
                atol=1e-5,
                rtol=0,
            )
        assert_close(cache, before, atol=0, rtol=0)


def test_results_do_not_depend_on_the_number_of_threads():
    sequences, inputs, scoring = packed_case(random.Random(3))
    inputs += [torch.randn(400, 64), torch.randn(64)]

    def gradients(threads):
        before, own = torch.get_num_threads(), [each.clone().requires_grad_() for each in inputs]
        torch.set_num_threads(threads)
        try:
            attention.attend_packed(
                *own[:3], scoring, attention.Sequences.of(sequences)
            ).square().sum().backward()
            layers.rms_norm(*own[3:], 1e-5).backward(inputs[3])
        finally:
            torch.set_num_threads(before)
        return [each.grad for each in own]

    assert_close(gradients(3), gradients(1), atol=0, rtol=0)


def test_nan_is_passed_on():
    query, key, value = torch.randn(3, 1, 1, 4, 8)
    key[0, 0, 2, 0] = torch.nan
    output = attention.attend_packed(
        query, key, value, Scoring(1.0, None, None), attention.Sequences.of([[0, 1, 2, 3]])
    )
    assert output.isnan().any(-1).flatten().tolist() == [False, False, True, True]
    assert layers.gated(torch.tensor([torch.nan]), torch.ones(1), False).isnan()


def test_the_kernels_are_compiled_once_and_a_failure_leaves_nothing(compiler, monkeypatch):
    monkeypatch.setenv("LIT_RLHF_CACHE", "cache")
    assert (
        compiler("no-such-compiler") is None
        and compiler("false") is None
        and not list(Path("cache").iterdir())
    )
    assert not library.serves(torch.ones(1))
    assert compiler("cc -O0") is not None and len(list(Path("cache").iterdir())) == 1
    monkeypatch.setattr(library, "_build", None)
    assert compiler("cc -O0") is not None and library.serves(torch.ones(1))
