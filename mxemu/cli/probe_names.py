"""The options of `mxemu probe` that choose a chip's units or, without a chip, only formats."""

from dataclasses import dataclass
from typing import Any

import click

from mxemu.cli.names import format_names
from mxemu.errors import InputError
from mxemu.hardware.cases.dot_products import Signature
from mxemu.hardware.kits import KitChip, KitRecipe
from mxemu.hardware.protocol import checked_signature
from mxemu.model.units.lookup import default_accumulator, format_pair, scaling_named, unit
from mxemu.model.units.unit import Unit


@dataclass(frozen=True)
class Names:
    arch: str | None
    instruction: str | None
    fmt: str | None
    acc: str | None
    k: int | None
    scale: str | None
    scale_block: int | None

    @property
    def narrowed(self) -> bool:
        """Whether they choose one unit of the chip."""
        return any(value is not None for name, value in vars(self).items() if name != "arch")

    def unit(self, arch: str) -> Unit:
        scales: dict[str, Any] = {"scale": self.scale, "scale_block": self.scale_block}
        formats, accumulator = format_names(self.fmt), format_names(self.acc)
        chosen = unit(arch, formats, acc=accumulator, instruction=self.instruction, **scales)
        if self.k not in (None, chosen.shape.k):
            raise InputError(
                f"{chosen} has k = {chosen.shape.k}, not {self.k}; --instruction chooses a shape"
            )
        return chosen

    def recipe(self, chip: KitChip) -> KitRecipe:
        return chip.recipe_for(self.unit(chip.arch))

    def signature(self) -> Signature:
        if (formats := format_names(self.fmt)) is None or self.instruction is not None:
            raise click.UsageError("give --arch, or without --instruction just --fmt")
        a, b = format_pair(formats)
        c, d = format_pair(format_names(self.acc) or default_accumulator(a, b))
        scaling = scaling_named(self.scale, self.scale_block)
        default_k = 32 if scaling else 16
        k = default_k if self.k is None else self.k
        return checked_signature(Signature(a, b, k, c, d, scaling))
