"""Names as they are typed on a command line."""

from mxemu.errors import InputError
from mxemu.units.architectures import architecture_named
from mxemu.units.lookup import unit
from mxemu.units.record import Unit


def format_names(text: str | None) -> str | list[str] | None:
    """One format's name, or the two of "e4m3,e5m2"."""
    return text.split(",") if text and "," in text else text


def arch_or_unit(text: str) -> str | Unit:
    """A GPU's name as it was given, or the unit in a file."""
    try:
        architecture_named(text)
    except InputError:
        return unit(text)
    return text
