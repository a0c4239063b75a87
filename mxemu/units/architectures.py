"""The architectures, and the names of their targets and products."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from mxemu.errors import unknown_name
from mxemu.formats import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, Format
from mxemu.units import amd, nvidia
from mxemu.units.record import Unit


@dataclass(frozen=True)
class Architecture:
    name: str
    vendor: str
    targets: tuple[str, ...]
    products: tuple[str, ...]
    """The best known comes first."""
    series: str = ""
    """A pattern for whole product lines, matched without case, spaces or punctuation."""
    eight_bit: tuple[Format, Format] = (E4M3, E5M2)
    """What this chip means by fp8 and bf8."""

    @property
    def units(self) -> tuple[Unit, ...]:
        return _units(self.vendor, self.name)


# A GeForce number ends in 50 to 90: "RTX 4000" and "RTX 5000" are workstation cards of other generations.
ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("cdna1", "AMD", ("gfx908",), ("MI100",)),
        Architecture("cdna2", "AMD", ("gfx90a",), ("MI250X", "MI250", "MI210")),
        Architecture(
            "cdna3",
            "AMD",
            ("gfx942", "gfx940", "gfx941"),
            ("MI300X", "MI300", "MI300A", "MI325X"),
            eight_bit=(E4M3FNUZ, E5M2FNUZ),
        ),
        Architecture("cdna4", "AMD", ("gfx950",), ("MI350X", "MI355X")),
        Architecture("volta", "NVIDIA", ("sm_70",), ("V100",), "v100s"),
        Architecture("turing", "NVIDIA", ("sm_75",), ("T4", "RTX 2060"), "rtx20([6-8]0|series)?"),
        Architecture(
            "ampere",
            "NVIDIA",
            ("sm_80", "sm_86", "sm_87"),
            ("A100", "A30", "A2", "A10", "A16", "A40", "RTX 3090", "RTX A6000", "Orin"),
            "rtx30([5-9]0|series)?|a10g|orin(nano|nx)",
        ),
        Architecture(
            "ada",
            "NVIDIA",
            ("sm_89",),
            ("L40S", "L4", "L40", "RTX 4090", "RTX 1000 Ada", "RTX 6000 Ada"),
            r"rtx40([5-9]0|series)?|rtx\d{3,4}(sff)?ada|adalovelace",
        ),
        Architecture("hopper", "NVIDIA", ("sm_90",), ("H100", "H200", "GH200")),
        Architecture("blackwell", "NVIDIA", ("sm_100",), ("B200", "GB200")),
        Architecture(
            "rtx-blackwell",
            "NVIDIA",
            ("sm_120",),
            ("RTX 5090", "RTX PRO 6000"),
            "rtx50([5-9]0|series)?|rtxpro6000blackwell",
        ),
    )
}

# What drivers print around a product's name.
_BRAND = "(nvidia|amd|instinct|tesla|geforce|jetson|agx)*"
_EDITION = (
    r"(sxm\d?|pcie|nvl|hbm\de?|oam|vf|ti|super|laptop|gpu|generation|maxq|workstation|server|edition"
    "|(16|24|32|40|48|80|94|96|141|180|192)gb)*"
)


@cache
def _units(vendor: str, name: str) -> tuple[Unit, ...]:
    return tuple((amd if vendor == "AMD" else nvidia).units(name))


def all_units() -> list[Unit]:
    return [unit for arch in ARCHITECTURES.values() for unit in arch.units]


def _squash(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


@cache
def _pattern(arch: Architecture) -> re.Pattern[str]:
    targets = [_squash(target) + "[af]?" * target.startswith("sm") for target in arch.targets]
    names = [_squash(arch.name), *targets, *map(_squash, arch.products), arch.series]
    return re.compile(f"{_BRAND}({'|'.join(filter(None, names))}){_EDITION}")


def _match(name: str) -> Architecture | None:
    # Target features (gfx942:sramecc+:xnack-), memory sizes and MIG slices say nothing about arithmetic.
    bare = re.sub(r":(sramecc|xnack)[+-]|\bmig \d.*|\b\d+ ?gb?\b", "", name.lower())
    return next((arch for arch in ARCHITECTURES.values() if _pattern(arch).fullmatch(_squash(bare))), None)


@lru_cache(maxsize=256)
def architecture_named(name: str) -> Architecture:
    """The architecture of a chip's name, in any case and spacing. It never guesses a neighbour."""
    # Some drivers print two products at once: "AMD Instinct MI250X/MI250".
    first, *others = {_match(part) for part in name.split("/")}
    if first is None or others:
        known = [
            text for arch in ARCHITECTURES.values() for text in (arch.name, *arch.targets, *arch.products)
        ]
        hint = f"choose an architecture ({', '.join(ARCHITECTURES)}), or one of its targets or products"
        raise unknown_name("GPU", name, known, hint)
    return first
