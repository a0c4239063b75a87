"""Convolution, attention and recurrent layers."""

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
    torch,
)

pytestmark = [nothing_passes_silently, pytest.mark.usefixtures("seeded")]


def test_convolution_equals_gemm_on_the_unfolded_input():
    x, w, bias = normal(2, 5, 9, 8), normal(4, 5, 3, 2), normal(4)
    with emulate(COARSE):
        y = F.conv2d(x, w, bias, stride=2, padding=1)
    patches = F.unfold(x, (3, 2), stride=2, padding=1)
    assert_bitwise(y.flatten(2), coarse(w.flatten(1), patches, bias=bias[:, None]))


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
    ],
    ids=str,
)
def test_convolution_and_its_gradients_are_exact_on_small_integers(axes, transposed, options):
    groups = options.get("groups", 1)
    kernel = (3, 2, 2)[:axes]
    shapes = (
        (2, 4, *(9, 8, 7)[:axes]),
        (4, 6 // groups, *kernel) if transposed else (6, 4 // groups, *kernel),
        (6,),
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
    assert_bitwise(y, coarse((scores - scores.logsumexp(-1, keepdim=True)).exp().bfloat16(), v))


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


def test_attention_with_dropout_stays_in_16_bits():
    with emulate("h100") as run:
        F.scaled_dot_product_attention(*(normal(2, 3, 20, 16) for _ in range(3)), dropout_p=0.5)
    assert run.emulated == {"bmm": 2}
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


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
