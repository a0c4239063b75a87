"""What goes into a kit's folder, and which names may."""

import dataclasses
import os
import re

import pytest

import mxemu
from mxemu.errors import InputError
from mxemu.probes import kits
from mxemu.probes.kits.folder import source_files
from mxemu.probes.kits.table import safe_name
from mxemu.units.architectures import ARCHITECTURES
from tests.probes.kits.tools import program, run

UNIT = mxemu.unit("mi300x", "bf16")
AWKWARD = [
    "",
    "a b",
    "a;b",
    "$(x)",
    "`x`",
    'a"b',
    "a'b",
    "a\n",
    "../a",
    "-o",
    "a%",
    "a*/",
    "a\\",
    "é",
    "a" * 101,
]


@pytest.mark.parametrize("text", AWKWARD)
def test_a_name_that_c_make_or_a_shell_would_interpret_is_refused(text):
    with pytest.raises(InputError, match="cannot name anything in a kit"):
        safe_name(text)


@pytest.mark.parametrize("field", ["instruction", "arch"])
def test_only_the_catalogues_names_reach_a_kit(field):
    renamed = dataclasses.replace(UNIT, **{field: "v_mfma$(x)"}, custom=True)
    with pytest.raises(kits.NoKitError):
        kits.kit_files([renamed])


def test_the_sources_check_names_again():
    with pytest.raises(InputError, match="cannot name anything in a kit"):
        source_files([dataclasses.replace(UNIT, instruction=f"{UNIT.instruction}$(x)")])


@pytest.mark.parametrize("setting", [{"cases": "1; x"}, {"seed": "$(x)"}, {"cases": -1}, {"seed": 2**64}])
def test_only_numbers_reach_the_makefile(setting):
    with pytest.raises(InputError, match="must be an integer"):
        source_files([UNIT], **setting)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_units_have_distinct_names_and_only_tcgen05_has_no_kit(arch):
    units = kits.kit_units(arch)
    assert len(set(map(kits.unit_name, units))) == len(units)
    left_out = set(ARCHITECTURES[arch].units) - set(units)
    assert all(unit.instruction.startswith("tcgen05.mma") for unit in left_out)


@pytest.mark.parametrize("arch", ["cdna3", "hopper"])
def test_a_kit_needs_only_its_own_files_and_says_that_it_never_ran(arch):
    files = {name: content.decode() for name, content in source_files(kits.kit_units(arch)).items()}
    assert {name for text in files.values() for name in re.findall(r'#include "(.*)"', text)} <= set(files)
    assert "No mxemu kit has run on a GPU yet" in files["README.md"]


def test_a_changed_rule_gets_the_same_kit():
    assert kits.kit_files([UNIT.replace(align_bits=20)])["kernels.hip"] == source_files([UNIT])["kernels.hip"]


def test_a_kit_is_for_one_architecture():
    with pytest.raises(InputError, match="a single architecture"):
        source_files([UNIT, mxemu.unit("mi100", "fp16")])


def test_one_existing_file_stops_them_all(tmp_path):
    (tmp_path / "second").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        kits.write_folder(tmp_path, {"first": b"1", "second": b"2"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"second": "mine"}


def test_hipcc_is_told_to_build_for_amd_whatever_the_environment_says():
    kits.write_folder(".", source_files([UNIT]))
    environment = {**os.environ, "HIP_PLATFORM": "nvidia"}
    done = run(program("make"), "-s", "COMPILER=printenv HIP_PLATFORM; true", "host.o", env=environment)
    assert done.stdout == "amd\n"
