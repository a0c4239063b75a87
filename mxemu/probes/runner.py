"""Devices that answer the runner protocol: any command, or an emulated unit in a device's place."""

import math
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import BinaryIO

from mxemu import __version__
from mxemu.errors import FileFormatError, InputError, InputTypeError
from mxemu.files import PathLike
from mxemu.formats import Array
from mxemu.probes.cases import Cases, Signature, emulate
from mxemu.probes.protocol import MAX_LABEL_LENGTH, RunnerLabels, describe, read_answer, request_bytes
from mxemu.units.record import Unit

_QUOTED_BYTES = 600


class RunnerError(InputError):
    """A runner did not start, failed, hung, or wrote something other than an answer."""


class Runner:
    """A command that is run as `argv REQUEST ANSWER` for each batch of cases, without a shell.

    `argv` is a list, a path, or one string that is split as a shell would split it. A batch that
    takes more than `timeout` seconds is stopped, along with every process that it started.
    """

    def __init__(self, argv: Sequence[PathLike] | PathLike, *, timeout: float = 60.0) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not 0 < timeout < math.inf:
            raise InputError(f"timeout is a positive number of seconds, not {timeout!r}")
        self.argv: tuple[str, ...] = _command(argv)
        self.timeout: float = float(timeout)
        self.labels: RunnerLabels | None = None
        """What the runner says of itself, once it has answered."""

    def __repr__(self) -> str:
        return f"Runner({list(self.argv)!r})"

    def answer(self, signature: Signature, cases: Cases) -> Array:
        """The device's result for each case, as words."""
        with tempfile.TemporaryDirectory(prefix="mxemu-") as folder:
            request, answer = Path(folder, "request"), Path(folder, "answer")
            request.write_bytes(request_bytes(signature, cases))
            with Path(folder, "log").open("w+b") as log:
                fault = self._run([*self.argv, str(request), str(answer)], log)
                if fault or not answer.is_file():
                    raise self._error((fault or "ended without writing an answer file") + _last_words(log))
            try:
                labels, words = read_answer(answer, signature, cases, name="answer file")
            except FileFormatError as error:
                raise self._error(f"wrote a bad {error}") from error
        if self.labels not in (None, labels):
            raise self._error(f"changed its device between batches, from {self.labels} to {labels}")
        self.labels = labels
        return words

    def _run(self, argv: list[str], log: BinaryIO) -> str | None:
        """What went wrong, if anything."""
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return f"could not be started: {error.strerror}"
        try:
            status = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return f"timed out: it gave no answer in {self.timeout:g} s and was stopped"
        finally:
            if process.returncode is None:
                _stop(process)
        if status < 0:
            return f"crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"failed with exit status {status}" if status else None

    def _error(self, fault: str) -> RunnerError:
        return RunnerError(f"the runner `{shlex.join(self.argv)}` {fault}")


class EmulatedRunner:
    """A unit that stands in for a device. Whatever is made from its answers is marked as model output."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        texts = f"emulated {unit}", unit.arch, unit.instruction, "", f"mxemu {__version__}"
        self.labels = RunnerLabels("model", *(text[:MAX_LABEL_LENGTH] for text in texts))

    def answer(self, signature: Signature, cases: Cases) -> Array:
        if signature._replace(k=self.unit.shape.k) != Signature.of(self.unit):
            raise InputError(f"{self.unit} cannot answer a request for {describe(signature)}")
        return emulate(self.unit, cases)


def _command(argv: object) -> tuple[str, ...]:
    if isinstance(argv, str):
        try:
            argv = shlex.split(argv)
        except ValueError as error:
            raise InputError(f"cannot split the runner's command {argv!r}: {error}") from error
    elif isinstance(argv, os.PathLike):
        argv = [os.path.abspath(argv)]
    if not isinstance(argv, list | tuple) or not all(isinstance(word, str | os.PathLike) for word in argv):
        raise InputTypeError(f"a runner is a command such as ['./runner'], not {argv!r}")
    words = tuple(os.fsdecode(word) for word in argv)
    if not words or any("\0" in word for word in words):
        raise InputError(f"a runner's command must name a program and hold no NUL, not {words!r}")
    return words


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    # A process that is stuck inside a GPU driver may not die even now.
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)


def _last_words(log: BinaryIO) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _QUOTED_BYTES))
    text = " ".join(log.read(_QUOTED_BYTES).decode(errors="replace").split())
    return f"; it said: {text!r}" if text else ""
