"""Loads a causal language model from the Hugging Face hub or a folder, and runs none of its code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from mxemu.errors import InputError, import_extra
from mxemu.tasks import single_threaded

_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model")
# Loading a model is not safe in two threads at once, and one model can fill the memory.
_ONE_MODEL = Lock()


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    import_extra("torch", "torch")
    transformers = import_extra("transformers", "torch")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except MemoryError:
        raise
    # The hub, the tokenizers and each weight format have exceptions of their own.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the language model {name!r}: {reason}") from error


def locate(name: str) -> tuple[str, str]:
    """A name that works from any directory, and what identifies the weights: a hash or a hub commit."""
    if not os.path.isdir(name):
        if os.path.exists(name) or name.startswith((".", os.sep, "~")):
            raise InputError(f"{name} is not a folder; give a model's folder or its Hugging Face name")
        with _loading(name) as transformers:
            return name, Path(transformers.utils.cached_file(name, "config.json")).parent.name
    if not Path(name, "config.json").is_file():
        raise InputError(f"{name} has no config.json; write the model there with save_pretrained")
    digest = hashlib.sha256()
    for path in sorted(Path(name).iterdir()):
        if path.suffix in _MODEL_FILES and path.is_file():
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return os.path.abspath(name), digest.hexdigest()


def load_config(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def checked_tokens(name: str, text: str) -> list[int]:
    tokens = list(load_tokenizer(name)(text.encode(errors="replace").decode())["input_ids"])
    if len(tokens) < 2 or max(tokens) >= load_config(name).vocab_size:
        raise InputError(
            f"the text must give at least 2 tokens, all known to the model, and gives {tokens[:5]}; "
            f"check the text, and that {name} has its own tokenizer"
        )
    return tokens


@contextmanager
def loaded(name: str, dtype: str) -> Iterator[Any]:
    """The model, for one task at a time, with gradients off."""
    torch = import_extra("torch", "torch")
    # Pinned again, since a worker's first task has only now loaded torch.
    with _ONE_MODEL, single_threaded(), torch.no_grad():
        yield _load_model(name, dtype)


def _load_model(name: str, dtype: str) -> Any:
    """The model with dropout off, attention as two plain matrix products, and no rules for generating."""
    with _loading(name) as transformers:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
        # Its own could penalise repeats or stop early, and greedy text is to depend on the logits alone.
        model.generation_config = transformers.GenerationConfig()
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {missing[0]}, which would be random in every run")
    return model.eval()
