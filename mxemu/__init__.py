"""The exact bits of AMD matrix cores and NVIDIA tensor cores, on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing mxemu costs neither NumPy nor Numba.
_HOMES = {
    "Captures": "probes.captured",
    "ConversionWarning": "errors",
    "MxemuError": "errors",
    "Plan": "units.plan",
    "Runner": "probes.runner",
    "Unit": "units.record",
    "cast": "ops.casting",
    "dot": "ops.products",
    "explain": "analysis.explain",
    "from_bits": "ops.casting",
    "gemm": "ops.gemm",
    "identify": "analysis.identify",
    "load_matrix": "dumps.matrices",
    "load_plan": "units.plan",
    "load_unit": "units.loading",
    "mfma": "ops.products",
    "multiword": "ops.multiword",
    "refine": "probes.refine",
    "save_dump": "dumps.saving",
    "to_bits": "ops.casting",
    "to_e4m3fnuz": "ops.fnuz",
    "unit": "units.lookup",
}
_SUBMODULES = ("testing", "torch")

__all__ = [
    "Captures",
    "ConversionWarning",
    "MxemuError",
    "Plan",
    "Runner",
    "Unit",
    "cast",
    "dot",
    "explain",
    "from_bits",
    "gemm",
    "identify",
    "load_matrix",
    "load_plan",
    "load_unit",
    "mfma",
    "multiword",
    "refine",
    "save_dump",
    "to_bits",
    "to_e4m3fnuz",
    "unit",
]

if TYPE_CHECKING:
    from mxemu.analysis.explain import explain
    from mxemu.analysis.identify import identify
    from mxemu.dumps.matrices import load_matrix
    from mxemu.dumps.saving import save_dump
    from mxemu.errors import ConversionWarning, MxemuError
    from mxemu.ops.casting import cast, from_bits, to_bits
    from mxemu.ops.fnuz import to_e4m3fnuz
    from mxemu.ops.gemm import gemm
    from mxemu.ops.multiword import multiword
    from mxemu.ops.products import dot, mfma
    from mxemu.probes.captured import Captures
    from mxemu.probes.refine import refine
    from mxemu.probes.runner import Runner
    from mxemu.units.loading import load_unit
    from mxemu.units.lookup import unit
    from mxemu.units.plan import Plan, load_plan
    from mxemu.units.record import Unit


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"mxemu.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mxemu' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mxemu.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
