"""The llm study on a tiny random GPT-2 in a local folder."""

import json
import re
import shutil

import pytest

import mxemu
from mxemu.errors import InputError
from mxemu.studies.llm import Llm
from mxemu.studies.perplexity import Perplexity
from mxemu.studies.pretrained import locate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.slow

WORDS = ["<unknown>", *(f"=<b>{number}" for number in range(1, 200))]
TOKENS = torch.arange(1, 13)[None]
TEXT = " ".join(WORDS[1:13])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    # Rules that the study must ignore: this model would stop at its first token, whichever that is.
    transformers.GenerationConfig(eos_token_id=[*range(len(WORDS))]).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def llm(study, tiny):
    def run(*more, model=tiny, **how):
        return study("llm --new-tokens 8 --steps 2", "--model", model, "--text", TEXT, *more, **how)

    return run


def load(folder, dtype):
    return transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def test_chips_with_one_rule_agree_exactly_and_others_by_a_rounding(llm, cell):
    summary = json.loads(llm("--arch", "h100,b200,mi300x", "--fmt", "fp16", "--json").stdout)["summary"]
    hopper, blackwell, cdna3 = summary
    assert [blackwell[name] for name in ("last_layer", "logits", "first_differing_token")] == [0, 0, "none"]
    assert blackwell["last_loss"] == hopper["last_loss"]
    assert 0 < cdna3["last_layer"] < 8 * 2**-11
    assert cell("value", arch="cdna3", measure="layer", index=2) == cdna3["last_layer"]


def test_the_first_differing_token_is_where_the_largest_logits_part(llm, tiny, cell, tmp_path, folder):
    coarse = mxemu.unit("h100", "bf16").replace(align_bits=3)
    coarse.save(tmp_path / "coarse.json")
    summary = json.loads(llm("--arch", "h100", "--arch", tmp_path / "coarse.json", "--json").stdout)[
        "summary"
    ]

    model, texts, logits = load(tiny, torch.bfloat16), [], []
    for arch in (coarse, "h100"):
        with mxemu.torch.emulate(arch), torch.no_grad():
            text = TOKENS
            for _ in range(8):
                text = torch.hstack([text, model(text).logits[:, -1:].argmax(-1)])
            texts.append(text[0, 12:].tolist())
            logits.append(model(TOKENS).logits.double())
    place, ours, theirs = next((i, x, y) for i, (x, y) in enumerate(zip(*texts, strict=True), 1) if x != y)
    assert summary[1]["first_differing_token"] == f"{place}: {WORDS[ours]!r} for {WORDS[theirs]!r}"
    assert cell("value", measure="logits", index=12) == (logits[0] - logits[1])[0, -1].abs().max()
    assert "<b>" not in (folder / "report.html").read_text()
    assert ",=<b>" not in (folder / "results.csv").read_text()


def test_training_follows_plain_pytorch_to_the_formats_precision(llm, tiny, cell):
    llm("--arch", "a100,mi300x", "--fmt", "tf32", "--learning-rate", 0.02)
    model, losses = load(tiny, torch.float64), []
    for _ in range(3):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        gradients = torch.autograd.grad(losses[-1], list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data -= 0.02 * gradient
    assert losses[2] < 0.9 * losses[0]
    for arch in ("ampere", "cdna3"):
        for step, loss in enumerate(losses):
            assert (
                2**-20 < abs(cell("value", arch=arch, measure="loss", index=step) / loss.item() - 1) < 2**-7
            )


def test_perplexity_in_every_format_on_the_chips_that_have_it(study, tiny, cell, folder, figures):
    text = " ".join(WORDS[1:80])
    result = study("llm --perplexity --tokens 40 --json --model", tiny, "--text", text)
    summary = json.loads(result.stdout)["summary"]
    chips = {fmt: [row["arch"] for row in summary if row["fmt"] == fmt] for fmt in Perplexity.default_fmts}
    everywhere, mx = ["hopper", "blackwell", "cdna3", "cdna4"], ["blackwell", "cdna4"]
    assert chips == {"bf16": everywhere, "fp8": everywhere, "mxfp8": mx, "mxfp4": mx, "nvfp4": ["blackwell"]}
    assert (folder / "figure.png").stat().st_size

    # The model has 32 positions, so the last 8 tokens are predicted in a window of their own.
    model, tokens = load(tiny, torch.bfloat16), torch.arange(1, 42)
    for fmt, options in ("bf16", {}), ("mxfp4", {"linear": "mxfp4", "exclude": [model.lm_head]}):
        with mxemu.torch.emulate("mi355x", **options), torch.no_grad():
            logits = torch.cat([model(tokens[None, :32]).logits[0], model(tokens[None, 32:40]).logits[0]])
        likelihoods = logits.double().softmax(-1)[range(40), tokens[1:]]
        expected = float(likelihoods.prod() ** (-1 / 40))
        assert cell("value", arch="cdna4", fmt=fmt, measure="perplexity") == pytest.approx(expected, 1e-5)


def test_a_quantised_format_asks_for_perplexity_of_a_text_file(study, tiny, tmp_path):
    path, arguments = tmp_path / "text.txt", ("llm --arch b200 --fmt MXFP6_E2M3 --model", tiny, "--text-file")
    path.write_bytes(TEXT.replace(" ", "\r\n").encode("utf-8-sig"))
    from_file = study(*arguments, path).stdout.splitlines()[:4]
    typed = study(*arguments[:2], "--text", TEXT, "--steps", 1, "--force")
    assert from_file == typed.stdout.splitlines()[:4] and "on 11 tokens" in typed.stdout
    assert "--steps has no effect" in typed.stderr
    path.write_bytes(TEXT.encode("utf-16"))
    assert "text.txt: byte 0 is not UTF-8" in study(*arguments, path, status=2).stderr
    assert "only the llm study" in study("stencil --fmt mxfp4", status=2).stderr


def test_a_cluster_changes_nothing(llm, folder, tmp_path, scheduler, figures):
    llm()
    llm("--scheduler", scheduler, output=tmp_path / "dask")
    for name in ("results.csv", "settings.json", "report.html"):
        assert (tmp_path / "dask" / name).read_bytes() == (folder / name).read_bytes()


def test_the_default_model_is_found_on_the_hub(study):
    """Only its settings and tokenizer are fetched."""
    try:
        _, revision = locate(Llm.model)
    except InputError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert re.fullmatch("[0-9a-f]{40}", revision)
    assert (
        "35 tokens of text and 1000 new ones exceed the model's 1024"
        in study("llm --new-tokens 1000", status=2).stderr
    )


def test_changed_weights_are_another_setting(llm, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    llm(model=copy)
    load(tiny, torch.float16).save_pretrained(copy)
    assert "revision was" in llm(model=copy, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--arch", "h100,sm_90"), "needs two architectures"),
        (("--fmt", "fp64"), "not fp64"),
        (("--fmt", "fp8,fp64"), "not fp64"),
        (("--fmt", "mxfp4", "--arch", "h100,mi300x"), "no mxfp4: hopper has no instruction"),
        (("--text-file", "a.txt"), "not both"),
        (("--text", ""), "at least 2 tokens"),
        (("--new-tokens", 21), "exceed the model's 32 positions"),
        (("--learning-rate", "nan"), "learning rate"),
    ],
)
def test_bad_settings_are_named(llm, folder, arguments, message):
    assert message in llm(*arguments, status=2).stderr
    assert not folder.exists()


def test_a_broken_model_is_named(llm, tiny, tmp_path):
    assert "is not a folder" in llm(model=tmp_path / "gone", status=2).stderr
    assert "has no config.json" in llm(model=tmp_path, status=2).stderr
    copy = shutil.copytree(tiny, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    assert "has no weights for" in llm(model=copy, status=2).stderr
    (copy / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load the language model" in llm(model=copy, status=2).stderr
