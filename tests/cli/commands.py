"""Running the command line in this process, which shares compiled kernels between tests."""

import json

from click.testing import CliRunner

from mxemu.cli import main


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def report(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))


def refusal(*arguments):
    """The one message that bad input gets."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert result.stderr.count("Error: ") == 1, result.stderr
    return result.stderr.partition("Error: ")[2].strip()
