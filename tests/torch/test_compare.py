"""`mxemu.torch.compare`."""

import pytest

import mxemu
from tests.torch.coarse import COARSE, coarse, nn, normal, nothing_passes_silently, torch

pytestmark = [nothing_passes_silently, pytest.mark.usefixtures("seeded")]

compare = mxemu.torch.compare


def test_the_first_layer_that_parts_and_how_far():
    # A sum of one product is exact on any unit, so only the last linear layer can differ.
    first, last = nn.Linear(1, 64, bias=False), nn.Linear(64, 8, bias=False)
    nn.init.constant_(first.weight, 2)
    model, x = nn.Sequential(first, nn.ReLU(), last, nn.Tanh()).bfloat16(), normal(5, 1).abs()
    found = compare(model, x, ["h100", COARSE, "b200"])
    assert found.first == {str(COARSE): "2", "b200": None}
    assert list(found.layers) == ["0", "1", "2", "3", "(model)"]

    hidden, weight = (2 * x).expand(5, 64), last.weight.detach().T
    ours, theirs = (
        coarse(hidden, weight).double(),
        mxemu.gemm(hidden, weight, "bf16", "h100", out="bf16").double(),
    )
    expected = (ours != theirs).double().mean(), (ours - theirs).norm() / theirs.norm()
    assert found.layers["2"][str(COARSE)] == pytest.approx(tuple(map(float, expected)))
    assert found.layers["1"][str(COARSE)] == (0, 0)
    assert "parts from h100 at layer 2" in str(found) and "b200 equals h100" in str(found)


class Gram(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = nn.ReLU()

    def forward(self, x):
        return {"gram": self.activation(self.activation(x) @ x.T), "nothing": None}


def test_a_product_between_submodules_is_blamed_on_their_parent():
    found = compare(Gram(), {"x": normal(4, 64)}, ["h100", COARSE])
    assert found.first == {str(COARSE): "(model)"}
    assert [bool(gaps[str(COARSE)].differing) for gaps in found.layers.values()] == [False, True, True]
    assert list(found.layers)[1] == "activation #2"


def test_every_run_starts_alike_and_leaves_no_trace():
    model = nn.Sequential(nn.Dropout(inplace=True), nn.BatchNorm1d(8), nn.Linear(8, 8)).bfloat16()
    x = normal(4, 8)
    before, state = x.clone(), torch.get_rng_state()
    assert compare(model, (x,), ["h100", "h100"]).first == {"h100 #2": None}
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)
    assert not model[1].running_mean.any() and not model[1]._forward_hooks


@pytest.mark.slow
def test_a_deep_model_is_reported_by_its_outer_modules():
    transformers = pytest.importorskip("transformers", reason="needs the torch extra")
    config = transformers.GPT2Config(vocab_size=99, n_positions=32, n_embd=64, n_layer=4, n_head=2)
    model = transformers.GPT2LMHeadModel(config).bfloat16().eval()
    found = compare(model, {"input_ids": torch.arange(8)[None]}, ["h100", COARSE])
    assert found.first[str(COARSE)] == "transformer.h.0.attn.c_attn"
    assert len(str(found).splitlines()) < 45 < len(found.layers) and "h.0.attn.c_attn  " in str(found)


@pytest.mark.parametrize(
    ("model", "archs", "options", "message"),
    [
        (torch.relu, ["h100", "b200"], {}, "torch.nn.Module"),
        (Gram(), "h100", {}, "at least two"),
        (Gram(), ["h100"], {}, "at least two"),
        (Gram(), ["b200", "h100"], {"linear": "mxfp4"}, "hopper has no"),
    ],
)
def test_bad_arguments_are_named(model, archs, options, message):
    with pytest.raises(mxemu.MxemuError, match=message):
        compare(model, normal(2, 2), archs, **options)
