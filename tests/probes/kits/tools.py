"""The compilers that the kits' tests need. `.ci/install-toolchains` installs them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLCHAINS = Path(os.environ.get("MXEMU_TOOLCHAINS", Path.home() / ".cache" / "mxemu-toolchains"))


def program(name):
    if not (found := shutil.which(name)):
        pytest.skip(f"{name} is absent; .ci/install-toolchains installs it")
    return found


def cuda_program(release, name):
    return program(TOOLCHAINS / f"cuda-{release}" / "bin" / name)


def run(*argv, status=0, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
