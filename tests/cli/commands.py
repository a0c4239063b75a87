"""Running the command line in this process, which shares compiled kernels between tests."""

import json
import shlex

from click.testing import CliRunner

from mxemu.cli import main


def invoked(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def mxemu_command(line, status=0):
    return invoked(*shlex.split(line), status=status)


def probe(line, status=0):
    return mxemu_command(f"probe {line}", status)


def run(*arguments, status=0):
    return invoked(*arguments, status=status).stdout


def report(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))


def refusal(*arguments):
    """The one message that bad input gets."""
    result = invoked(*arguments, status=2)
    assert result.stdout == "" and result.stderr.count("Error: ") == 1, result.output
    return result.stderr.partition("Error: ")[2].strip()
