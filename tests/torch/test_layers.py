"""Convolution, attention and recurrent layers."""

import math
from contextlib import nullcontext
from functools import partial

import pytest

from mxemu import gemm
from mxemu.testing import assert_bitwise
from tests.torch.coarse import (
    COARSE,
    F,
    coarse,
    emulate,
    nn,
    normal,
    nothing_passes_silently,
    one_by_one,
    torch,
)

pytestmark = [nothing_passes_silently, pytest.mark.usefixtures("seeded")]

SDPBackend, sdpa_kernel = nn.attention.SDPBackend, nn.attention.sdpa_kernel


def test_convolution_is_gemm_on_the_unfolded_input_and_then_the_bias():
    x, w, bias = normal(2, 5, 9, 8), normal(4, 5, 3, 2), normal(4)
    with emulate(COARSE):
        y = F.conv2d(x, w, bias, stride=2, padding=1)
    patches = F.unfold(x, (3, 2), stride=2, padding=1)
    assert_bitwise(y.flatten(2), coarse(w.flatten(1), patches) + bias[:, None])


@pytest.mark.parametrize(
    ("arch", "layout", "from_bias"),
    [
        (COARSE, torch.contiguous_format, True),
        (COARSE, torch.channels_last, False),
        ("mi250x", torch.contiguous_format, False),
    ],
)
def test_depthwise_convolution_uses_no_matrix_unit(arch, layout, from_bias):
    x, w, bias = normal(2, 4, 9, 8), normal(4, 1, 3, 3), normal(4)
    # Beside this bias, only a sum that starts from it loses the small products.
    x[0, 0, 0, 2], w[0, 0, 0, 2], bias[0] = 2**10, -(2**10), 2**20
    with emulate(arch):
        y = F.conv2d(x.contiguous(memory_format=layout), w, bias, groups=4)
    patches = F.unfold(x, 3).unflatten(1, (4, 9)).mT
    expected = one_by_one(patches, w.reshape(4, 1, 9), bias[:, None].float() * from_bias).bfloat16()
    assert_bitwise(y.flatten(2), expected if from_bias else expected + bias[:, None])


def outputs_and_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    weights = (torch.arange(y.numel()).reshape(y.shape) % 5 - 2).to(y.dtype)
    return [y, *torch.autograd.grad(y, inputs, weights)]


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1, "groups": 2},
        {"stride": 3, "dilation": 2, "padding": 5},
        {"dilation": 2},
        {"groups": 4, "stride": 2},
    ],
    ids=str,
)
def test_convolution_and_its_gradients_are_exact_on_small_integers(axes, transposed, options):
    groups = options.get("groups", 1)
    kernel = (3, 2, 2)[:axes]
    shapes = (
        (2, 4, *(9, 8, 7)[:axes]),
        (4, 12 // groups, *kernel) if transposed else (12, 4 // groups, *kernel),
        (12,),
    )
    inputs = [torch.randint(-3, 4, shape).float() for shape in shapes]
    options = options | {"output_padding": 1} if transposed and options else options
    function = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    with emulate("mi300x", fmt="tf32") as run:
        actual = outputs_and_gradients(lambda *x: function(*x, **options), inputs)
    expected = outputs_and_gradients(lambda *x: function(*x, **options), inputs)
    assert all(map(torch.equal, actual, expected))
    assert run.emulated == {"convolution": 1, "convolution_backward": 1}


def test_attention_is_two_products_around_an_fp32_softmax():
    q, k, v = (normal(2, 3, 20, 16) for _ in range(3))
    with emulate(COARSE):
        y = F.scaled_dot_product_attention(q, k, v)
    scores = gemm(q, k.mT, None, COARSE, alpha=0.25)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    assert_bitwise(y, (gemm(weights.bfloat16(), v, None, COARSE) / weights.sum(-1, keepdim=True)).bfloat16())


def test_attention_over_many_keys_survives_a_chip_that_flushes():
    # Each normalised weight, 2^-15, would be a subnormal fp16.
    q, k, v = (torch.full((1, 1, n, 8), x).half() for n, x in ((1, 0), (32768, 1), (32768, 3)))
    with emulate("mi250x"):
        assert F.scaled_dot_product_attention(q, k, v).tolist() == [[[[3] * 8]]]


MASK = torch.arange(42).reshape(6, 7) % 4 * torch.arange(6)[:, None] > 0  # its first row attends to nothing


@pytest.mark.parametrize(
    ("key_heads", "options"),
    [(4, {}), (4, {"is_causal": True, "scale": 0.7}), (4, {"attn_mask": MASK}), (2, {"enable_gqa": True})],
)
def test_attention_and_its_gradients_mean_what_pytorchs_do(key_heads, options):
    # The softmax is not emulated, so fp64 closeness is the most that can hold.
    inputs = [
        normal(2, heads, n, 8, dtype=torch.float64) for heads, n in ((4, 6), (key_heads, 7), (key_heads, 7))
    ]
    with emulate("h100") as run:
        actual = outputs_and_gradients(lambda *x: F.scaled_dot_product_attention(*x, **options), inputs)
    expected = outputs_and_gradients(lambda *x: F.scaled_dot_product_attention(*x, **options), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    assert run.emulated.total() == 2


@pytest.mark.parametrize("case", ["dropout", "narrow values", "learnt bias", "math", "three axes"])
def test_scores_are_never_rounded_to_16_bits(case):
    # The scores are 513 and 512, which bf16 cannot tell apart.
    q = torch.tensor([[[[512, 1, 0, 0]]]]).bfloat16()
    k = torch.tensor([[[[1, 1, 0, 0], [1, 0, 0, 0]]]]).bfloat16()
    v = torch.eye(2, 2 if case == "narrow values" else 4)[None, None].bfloat16().requires_grad_()
    options = {
        "dropout": {"dropout_p": 1e-9},
        "learnt bias": {"attn_mask": q.new_zeros(1, 2).requires_grad_()},
    }
    inputs = [x[0] if case == "three axes" else x for x in (q, k, v)]
    with emulate("h100"), sdpa_kernel(SDPBackend.MATH) if case == "math" else nullcontext():
        y = F.scaled_dot_product_attention(*inputs, scale=1, **options.get(case, {}))
    y.sum().backward()
    first = torch.tensor(1 / (1 + math.exp(-1))).bfloat16()
    assert y.flatten()[0] == v.grad.flatten()[0] == first


@pytest.mark.parametrize("mask", [None, MASK, "learnt"], ids=["causal", "masked", "learnt"])
def test_dropout_takes_the_same_weights_in_both_passes(mask):
    # With one-hot values the output is the weights themselves, and so shows which were kept.
    inputs = [torch.randn(2, 4, 6, 8), torch.randn(2, 2, 7, 8), torch.eye(7).expand(2, 2, 7, 7)]
    inputs += [torch.randn(4, 1, 7)] if isinstance(mask, str) else []

    def attend(q, k, v, mask=mask, **options):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True, **options
        )

    with emulate("h100", fmt="torch") as run:
        actual = outputs_and_gradients(partial(attend, dropout_p=0.25), inputs)
    kept, possible = actual[0] != 0, attend(*inputs) != 0

    def by_hand(q, k, v, *mask):
        return (attend(q, k, inputs[2], *mask) * kept / 0.75) @ v.repeat_interleave(2, 1)

    torch.testing.assert_close(actual, outputs_and_gradients(by_hand, inputs))
    assert 0.65 < kept.sum() / possible.sum() < 0.85
    assert run.emulated.total() == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_transformer_layer_is_kept_off_its_fused_path(mode):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).bfloat16().eval()
    with mode(), emulate("mi300x") as run:
        layer(normal(2, 5, 16))
    assert run.emulated.total() == 5


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_gives_the_same_bits_on_its_fast_path(need_weights):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).bfloat16(), normal(2, 5, 16)
    with emulate(COARSE):
        training = layer(x, x, x, need_weights=need_weights)[0]
        with torch.no_grad():
            serving = layer.eval()(x, x, x, need_weights=need_weights)[0]
    assert_bitwise(serving, training)
    assert not torch.equal(layer(x, x, x)[0], serving)


def test_an_encoder_with_a_padding_mask_does_not_turn_to_nested_tensors():
    encoder = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).bfloat16().eval()
    )
    with torch.no_grad(), emulate("h100") as run:
        encoder(normal(2, 5, 8), src_key_padding_mask=torch.arange(5) >= torch.tensor([[3], [5]]))
    assert run.emulated.total() == 10


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_is_emulated_step_by_step(kind):
    with emulate("h100", fmt="tf32") as run:
        getattr(nn, kind)(8, 8)(torch.randn(3, 2, 8))[0].sum().backward()
    assert run.emulated == {"addmm": 4, "mm": 6}
    assert torch.backends.mkldnn.enabled


def test_a_convolutional_network_runs_under_autocast():
    network = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same", padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Conv2d(2, 2, 3, groups=2),
        nn.Flatten(),
        nn.LazyLinear(3),
    )
    with emulate("mi300x") as run, torch.autocast("cpu", torch.bfloat16):
        y = network(torch.randn(2, 2, 5, 5).to(memory_format=torch.channels_last))
    y.sum().backward()
    assert run.emulated == {"convolution": 3, "convolution_backward": 3, "addmm": 1, "mm": 2}
