"""The wheel, away from the checkout; and the package without its extras."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.io import savemat

ROOT = Path(__file__).parents[1]
EXTRAS = ["torch", "transformers", "matplotlib", "dask", "distributed", "scipy.io", "safetensors"]


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the unpacked wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("mxemu", "reference_dumps"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=folder / "source", check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def without_extras(site, folder, program):
    prelude = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})); import mxemu.cli\n"
    prelude += f"assert mxemu.__file__.startswith({str(site)!r})\n"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, "-c", prelude + program]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_wheel_holds_every_file(site):
    dumps = {f"reference_dumps/{name}" for name in files_under(ROOT / "reference_dumps")}
    assert files_under(site / "mxemu") == files_under(ROOT / "mxemu") | dumps
    assert (site / "mxemu" / "py.typed").exists()


@pytest.mark.parametrize(
    ("command", "printed"),
    [("verify", "0 mismatches in"), ("probe --arch mi300x --fmt bf16 -o kit", "kit")],
)
def test_the_wheel_works_without_extras(site, tmp_path, command, printed):
    done = without_extras(site, tmp_path, f"mxemu.cli.main({command.split()})")
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("study accumulation -o out", "plot"),
        ("verify --scheduler tcp://127.0.0.1:1", "dask"),
        ("compare data.mat", "files"),
        ("compare data.safetensors", "files"),
    ],
)
def test_a_missing_extra_is_one_line(site, tmp_path, command, extra):
    matrices = {"a": np.eye(2), "b": np.eye(2)}
    savemat(tmp_path / "data.mat", matrices)
    save_file(matrices, tmp_path / "data.safetensors")
    done = without_extras(site, tmp_path, f"mxemu.cli.main({command.split()})")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"pip install '.[{extra}]'" in line


def test_the_torch_module_names_its_extra(site, tmp_path):
    done = without_extras(site, tmp_path, "mxemu.torch")
    assert "pip install '.[torch]'" in done.stderr.splitlines()[-1]
