"""The one small file that a user sends back: a summary, and the files that its entries list.

A run only adds to it. What an earlier run measured stays until the same thing is measured again.
"""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from mxemu import __version__
from mxemu.errors import InputError
from mxemu.hardware.kits import KitChip
from mxemu.io.files import atomic_writer, envelope, open_envelope

SUMMARY_VERSION = 1
_SUMMARY = "summary.json"
# What reading raises for a file that is not a whole zip, or whose summary has another form.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, LookupError, TypeError, ValueError)

Section = Literal["units", "steps"]
_NAME_FIELDS: dict[Section, str] = {"units": "unit", "steps": "step"}


class SurveyArchive:
    def __init__(self, folder: Path, chip: KitChip | None, *, force: bool) -> None:
        """Open the chip's archive. One that cannot be read raises InputError, or with `force` is dropped."""
        name, targets = (chip.name, chip.targets) if chip else ("unknown", ())
        self.path = folder / f"mxemu-{name}.zip"
        self.heading = {"mxemu": __version__, "chip": name, "targets": targets}
        self.has_news = False
        """Whether this run has added a measurement."""
        self._entries: dict[Section, dict[str, dict[str, Any]]] = {"units": {}, "steps": {}}
        self._members: dict[str, bytes] = {}
        if self.path.exists():
            try:
                self._entries, self._members = self._read()
            except _UNREADABLE as error:
                if not force:
                    raise InputError(
                        f"cannot add to {self.path} ({error}); move it away, or pass --force to overwrite it"
                    ) from error

    @property
    def has_measurements(self) -> bool:
        return bool(self._members)

    def entry(self, section: Section, name: str) -> dict[str, Any] | None:
        return self._entries[section].get(name)

    def add(self, section: Section, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Store an entry with its files, and write the archive. A failure never replaces a measurement."""
        name = entry[_NAME_FIELDS[section]]
        earlier = self._entries[section].get(name, {}).get("files", [])
        if earlier and not files:
            return
        self._members = {
            member: content for member, content in self._members.items() if member not in earlier
        }
        self._members |= files
        self._entries[section][name] = {**entry, "files": list(files)}
        self._write()
        self.has_news |= bool(files)

    def files_of(self, section: Section, name: str) -> dict[str, bytes]:
        entry = self.entry(section, name)
        return {member: self._members[member] for member in entry["files"]} if entry else {}

    def _read(self) -> tuple[dict[Section, dict[str, dict[str, Any]]], dict[str, bytes]]:
        with zipfile.ZipFile(self.path) as archive:
            summary = open_envelope(json.loads(archive.read(_SUMMARY)), "survey", SUMMARY_VERSION, _SUMMARY)
            entries = {
                section: {entry[field]: entry for entry in summary.get(section, [])}
                for section, field in _NAME_FIELDS.items()
            }
            files: dict[str, bytes] = {}
            for section_entries in entries.values():
                for entry in section_entries.values():
                    files |= {name: archive.read(name) for name in entry["files"]}
            return entries, files

    def _write(self) -> None:
        sections = {str(section): list(entries.values()) for section, entries in self._entries.items()}
        summary = json.dumps(envelope("survey", SUMMARY_VERSION, {**self.heading, **sections}), indent=1)
        with (
            atomic_writer(self.path) as stream,
            zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            archive.writestr(_SUMMARY, summary + "\n")
            for name, content in self._members.items():
                archive.writestr(name, content)
