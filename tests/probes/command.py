import shlex

from click.testing import CliRunner

from mxemu.cli import main


def mxemu_command(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def probe(line, status=0):
    return mxemu_command(f"probe {line}", status)
