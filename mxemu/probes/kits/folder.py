"""The files of a probe folder: targeted vectors for any signature, and a GPU kit for known instructions."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from string import Template

from mxemu.errors import InputError
from mxemu.files import PathLike, refuse_overwrite, write_atomically
from mxemu.probes import suites
from mxemu.probes.cases import Signature, emulate
from mxemu.probes.kits import cuda, hip
from mxemu.probes.kits.table import (
    instructions_header,
    kit_unit,
    layout,
    safe_name,
    signature_name,
    unit_name,
)
from mxemu.probes.protocol import describe, request_bytes
from mxemu.probes.vectors import as_cases, render, targeted
from mxemu.units.architectures import ARCHITECTURES, Architecture
from mxemu.units.record import Unit

DEFAULT_CASES = 10_000_000

_SOURCES = files("mxemu.probes.kits") / "sources"
_COPIED = ("device.h", "gpu.h", "host.cpp", "layout.h", "protocol.h", "sha256.h", "suite.h", "tiles.h")

_VENDORS = {
    "NVIDIA": {
        "compiler": "nvcc",
        "home": "/usr/local/cuda",
        "toolkit": "CUDA 12 or later",
        "visible": "CUDA_VISIBLE_DEVICES",
        "source": "kernels.cu",
        "flags": "$(foreach t,$(TARGETS),-gencode=arch=$(t:sm_%=compute_%),code=$(t))",
        "denormals": "--ftz=false",
        "environment": "",
    },
    "AMD": {
        "compiler": "hipcc",
        "home": "/opt/rocm",
        "toolkit": "ROCm",
        "visible": "HIP_VISIBLE_DEVICES",
        "source": "kernels.hip",
        "flags": "$(TARGETS:%=--offload-arch=%)",
        "denormals": "-fno-gpu-flush-denormals-to-zero",
        "environment": "\n# Otherwise hipcc may call nvcc, if it finds one.\nexport HIP_PLATFORM = amd\n",
    },
}
# wgmma and block scales exist only on the "a" targets, and compilers have dropped gfx940 and gfx941.
_TARGETS = {"hopper": ("sm_90a",), "rtx-blackwell": ("sm_120a",), "cdna3": ("gfx942",)}
_TOOLKITS = {
    "volta": "CUDA 12 (CUDA 13 no longer builds for Volta)",
    "blackwell": "CUDA 12.8 or later",
    "rtx-blackwell": "CUDA 12.8 or later",
    "cdna4": "ROCm 7 or later",
}

# Many units of one chip share a signature.
_targeted = lru_cache(maxsize=64)(targeted)


class _Template(Template):
    delimiter = "@"  # make and the shell need the dollar


def vector_files(signature: Signature, model: Unit | None = None) -> dict[str, bytes]:
    """A folder without a kit, for a runner of the user's own."""
    name = signature_name(signature)
    options = _format_options(signature)
    if signature.scaling:
        options += f" --scale {signature.scaling.format} --scale-block {signature.scaling.block}"
    readme = _filled("README.vectors.md.in", name=name, formats=describe(signature), options=options)
    return {"README.md": readme, **_vectors(name, signature, model)}


def kit_files(units: Sequence[Unit], *, cases: int = DEFAULT_CASES, seed: int = 0) -> dict[str, bytes]:
    """A kit for some units of one architecture, with their vectors."""
    contents = source_files([kit_unit(unit) for unit in units], cases=cases, seed=seed)
    for unit in units:
        contents |= _vectors(unit_name(unit), Signature.of(unit), unit)
    return contents


def source_files(units: Sequence[Unit], *, cases: int = DEFAULT_CASES, seed: int = 0) -> dict[str, bytes]:
    if len({unit.arch for unit in units}) != 1:
        raise InputError("a kit holds one or more units of a single architecture")
    suites.check_suite(cases, seed)
    arch = ARCHITECTURES[units[0].arch]
    names = [unit_name(unit) for unit in units]
    vendor = _VENDORS[arch.vendor]
    settings = {
        **vendor,
        "arch": safe_name(arch.name),
        "toolkit": _TOOLKITS.get(arch.name, vendor["toolkit"]),
        "targets": " ".join(map(safe_name, _TARGETS.get(arch.name, arch.targets))),
        "cases": str(cases),
        "seed": str(seed),
        "units": " \\\n".join(f"  {name}" for name in names),
        "name": names[0],
        "options": _format_options(Signature.of(units[0])),
        "count": "one unit" if len(units) == 1 else f"{len(units)} units",
    }
    return {
        "README.md": _filled("README.kit.md.in", **settings),
        "Makefile": _filled("Makefile.in", **settings),
        "instructions.h": instructions_header(units).encode(),
        settings["source"]: _kernels(arch, units).encode(),
        **{name: (_SOURCES / name).read_bytes() for name in _COPIED},
    }


def make_folder(folder: PathLike) -> None:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder")
    Path(folder).mkdir(parents=True, exist_ok=True)


def write_folder(folder: PathLike, contents: Mapping[str, bytes], *, force: bool = False) -> None:
    """Write all the files or, if one exists and `force` is not set, none."""
    for name in contents:
        refuse_overwrite(Path(folder, name), force=force)
    make_folder(folder)
    for name, content in contents.items():
        write_atomically(Path(folder, name), content)


def _format_options(signature: Signature) -> str:
    a, b, k, c, d, _ = signature
    return f"--fmt {a},{b} --acc {c},{d} --k {k}"


def _filled(template: str, **values: str) -> bytes:
    return _Template((_SOURCES / template).read_text("utf-8")).substitute(values).encode()


def _vectors(name: str, signature: Signature, model: Unit | None) -> dict[str, bytes]:
    vectors = _targeted(signature)
    cases = as_cases(vectors)
    # For so few cases, compiling each unit's SIMD path would take far longer than it saves.
    text = render(signature, vectors, {"model": emulate(model, cases, path="general")} if model else None)
    return {f"{name}.request": request_bytes(signature, cases), f"{name}.vectors.txt": text.encode()}


def _kernels(arch: Architecture, units: Sequence[Unit]) -> str:
    lines = ["// One kernel for each unit of instructions.h, written by `mxemu probe`.", '#include "gpu.h"']
    if any(layout(unit) == "WMMA" for unit in units):
        lines += ["", "#include <mma.h>"]
    for index, unit in enumerate(units):
        lines += ["", f"// {unit_name(unit)}", *_kernel(arch, unit, index)]
    entries = ", ".join(f"entry_{index}" for index in range(len(units)))
    lookup = f"  const Kernel kernels[] = {{{entries}}};", "  return kernels[instruction];"
    return "\n".join([*lines, "", "static Kernel kernel_of(int instruction) {", *lookup, "}", ""])


def _kernel(arch: Architecture, unit: Unit, index: int) -> list[str]:
    nvidia = arch.vendor == "NVIDIA"
    lines = [
        f'extern "C" __global__ void kernel_{index}(Tiles tiles) {{',
        *(f"  {line}" for line in (cuda if nvidia else hip).body(unit)),
        "}",
        f'static Kernel entry_{index} = {{kernel_{index}, ""}};',
    ]
    if not nvidia or not (oldest := cuda.oldest_toolkit(unit)):
        return lines
    # An older compiler still builds the kit's other units.
    major, minor = oldest
    reason = f"{unit_name(unit)} needs CUDA {major}.{minor} or later"
    absent = f'static Kernel entry_{index} = {{nullptr, "{reason}"}};'
    return [f"#if CUDA_AT_LEAST({major}, {minor})", *lines, "#else", absent, "#endif"]
