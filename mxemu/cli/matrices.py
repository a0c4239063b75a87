"""The options of every command that reads matrices. They go to `mxemu.load_matrix`."""

import click

from mxemu.cli.scheduler import Command

_bits = click.option(
    "--bits/--values",
    default=None,
    help="Whether integers and hex in the files are bit patterns or values, where they could be either.",
)
_header = click.option(
    "--header/--no-header",
    default=None,
    help="Whether a first row of numbers, such as 0,1,2, labels the columns.",
)
_decimal = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark of text files, where it is not clear.",
)


def matrix_options(command: Command) -> Command:
    """Give a command the parameters `bits: bool | None`, `header: bool | None` and `decimal: str | None`."""
    return _bits(_header(_decimal(command)))
