"""Captures: a device's answers to the targeted vectors and to a random suite, and their full form.

A full capture is a header line and then records, each a JSON line and its words. Records are only
ever appended, so an interrupted run loses at most the one that it was writing.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mxemu.errors import FileFormatError, InputError
from mxemu.files import PathLike, envelope, write_atomically
from mxemu.formats import Array
from mxemu.probes import protocol, suites
from mxemu.probes.cases import Cases, Signature
from mxemu.probes.protocol import Labels, digest, encode, json_line, parse_count, parse_digest, reading
from mxemu.probes.runner import EmulatedRunner, Runner

KIND = "capture"
SUFFIX = ".capture"
MAX_VECTOR_BYTES = 256 << 20

Progress = Callable[[float, float], None]


class Chunk(NamedTuple):
    """The size of one chunk of the suite, and the digests of its inputs and of the device's outputs."""

    cases: int
    inputs: str
    outputs: str

    @classmethod
    def of(cls, cases: Cases, d: Array) -> "Chunk":
        return cls(cases.size, digest(*cases), digest(d))

    @classmethod
    def parse(cls, fields: Mapping[str, Any], largest: int) -> "Chunk":
        count = parse_count(fields, largest=largest)
        return cls(count, parse_digest(fields, "inputs"), parse_digest(fields, "outputs"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Capture(ABC):
    """What the full and the compact form share. It pickles, and holds none of the suite's words."""

    path: str
    signature: Signature
    labels: Labels
    seed: int
    vectors: Cases
    vector_answers: Array
    chunks: tuple[Chunk, ...]

    @property
    def suite_size(self) -> int:
        return sum(chunk.cases for chunk in self.chunks)

    @property
    def count(self) -> int:
        return self.vectors.size + self.suite_size

    def inputs(self, index: int) -> Cases:
        """A chunk's cases, made again from the seed."""
        cases = suites.suite_chunk(self.signature, self.seed, index, self.chunks[index].cases)
        if digest(*cases) != self.chunks[index].inputs:
            raise FileFormatError(
                f"{self.path}: the inputs of chunk {index} are not those of seed {self.seed}; "
                "the file is damaged, or its runner's generator is wrong"
            )
        return cases

    @abstractmethod
    def answers(self, index: int, cases: Cases, guess: Array | None = None) -> tuple[Array, Array]:
        """The rows of a chunk whose results are known, and those results. A right `guess` can save work."""

    def _damaged(self, index: int) -> FileFormatError:
        return FileFormatError(
            f"{self.path}: chunk {index} is damaged: its outputs do not match their digest"
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class FullCapture(Capture):
    offsets: tuple[int, ...]
    """Where the vectors' record ends, and then each chunk's."""
    torn: bool
    """Whether the file goes on, with less than a whole record."""

    def answers(self, index: int, cases: Cases, guess: Array | None = None) -> tuple[Array, Array]:
        words = self.intact_words(index)
        if words is None:
            raise self._damaged(index)
        return np.arange(len(words)), words

    def intact_words(self, index: int) -> Array | None:
        fmt, chunk = self.signature.d_format, self.chunks[index]
        with reading(self.path), open(self.path, "rb") as stream:
            stream.seek(self.offsets[index + 1] - chunk.cases * fmt.dtype.itemsize)
            words = protocol.read_words(stream, fmt, chunk.cases)
        return words if digest(words) == chunk.outputs else None


def header_fields(signature: Signature, labels: Labels, seed: int) -> dict[str, Any]:
    return {
        **protocol.signature_fields(signature),
        **labels._asdict(),
        "suite": suites.VERSION,
        "seed": int(seed),
    }


def parse_header(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `header_fields`, as arguments of a `Capture`."""
    if (version := parse_count(fields, "suite")) != suites.VERSION:
        raise InputError(f"it uses version {version} of the random suites; this mxemu has {suites.VERSION}")
    seed = parse_count(fields, "seed", suites.MAX_SEED)
    return {"signature": protocol.parse_signature(fields), "labels": Labels.parse(fields), "seed": seed}


def read_vectors(stream: BinaryIO, signature: Signature, record: Chunk) -> dict[str, Any]:
    """The words of the vectors' record, as arguments of a `Capture`."""
    cases = protocol.read_cases(stream, signature, record.cases)
    words = protocol.read_words(stream, signature.d_format, record.cases)
    if Chunk.of(cases, words) != record:
        raise InputError("its targeted vectors are damaged: they do not match their digests")
    return {"vectors": cases, "vector_answers": words}


def most_vectors(signature: Signature) -> int:
    return MAX_VECTOR_BYTES // protocol.case_bytes(signature)


def read_full(path: PathLike) -> FullCapture:
    with reading(path), open(path, "rb") as stream:
        header = parse_header(protocol.read_header(stream, KIND, path))
        signature = header["signature"]
        fields = protocol.parse_line(stream.readline(protocol.MAX_LINE_BYTES), "the vectors' record")
        vectors = read_vectors(stream, signature, Chunk.parse(fields, most_vectors(signature)))
        chunks: list[Chunk] = []
        offsets = [stream.tell()]
        while (line := stream.readline(protocol.MAX_LINE_BYTES)).endswith(b"\n"):
            fields = protocol.parse_line(line, f"chunk {len(chunks)}")
            if parse_count(fields, "chunk") != len(chunks):
                raise InputError(f"chunk {fields['chunk']} stands where chunk {len(chunks)} belongs")
            chunk = Chunk.parse(fields, suites.CHUNK_CASES)
            if (size := chunk.cases * signature.d_format.dtype.itemsize) > protocol.bytes_left(stream):
                break
            chunks.append(chunk)
            offsets.append(stream.seek(size, os.SEEK_CUR))
    return FullCapture(
        path=os.fspath(path),
        chunks=tuple(chunks),
        offsets=tuple(offsets),
        torn=bool(line),
        **header,
        **vectors,
    )


def record(
    path: PathLike,
    runner: Runner | EmulatedRunner,
    signature: Signature,
    vectors: Cases,
    *,
    cases: int,
    seed: int = 0,
    force: bool = False,
    progress: Progress | None = None,
) -> FullCapture:
    """Ask a runner, and write a full capture. One that exists is continued, or with `force` replaced."""
    suites.check_suite(cases, seed)
    sizes = suites.chunk_sizes(cases)
    words = runner.answer(signature, vectors)
    assert runner.labels is not None
    header, asked = header_fields(signature, runner.labels, seed), Chunk.of(vectors, words)
    if force or not os.path.lexists(path):
        lines = json_line(envelope(KIND, protocol.VERSION, header)) + json_line(asked._asdict())
        write_atomically(path, lines + encode(*vectors, words))
    finished = _resume(path, header, asked, sizes)
    with open(path, "ab") as stream:
        for index in range(finished, len(sizes)):
            chunk = suites.suite_chunk(signature, seed, index, sizes[index])
            words = runner.answer(signature, chunk)
            stream.write(json_line({"chunk": index, **Chunk.of(chunk, words)._asdict()}) + encode(words))
            stream.flush()
            os.fsync(stream.fileno())
            if progress:
                progress(index + 1, len(sizes))
    return read_full(path)


def _resume(path: PathLike, header: Mapping[str, Any], vectors: Chunk, sizes: list[int]) -> int:
    """Cut off whatever must be asked again, and return how many chunks remain."""
    advice = "choose another name, or pass --force to overwrite it"
    try:
        found = read_full(path)
    except FileFormatError as error:
        raise InputError(f"cannot continue {error}; {advice}") from error
    theirs = header_fields(found.signature, found.labels, found.seed)
    differences = [name for name in header if header[name] != theirs[name]]
    if differences or Chunk.of(found.vectors, found.vector_answers) != vectors:
        what = ", ".join(differences) or "targeted vectors or their answers"
        raise InputError(f"{path} is a capture that differs in its {what}; {advice}")
    wanted = dict(enumerate(sizes))
    kept = 0
    for chunk in found.chunks:
        if chunk.cases < wanted.get(kept, 0) or found.intact_words(kept) is None:
            break
        kept += 1
    os.truncate(path, found.offsets[kept])
    return kept
