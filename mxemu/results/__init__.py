"""Stored results: reading, writing and verification."""

from mxemu.results.discover import read_sets
from mxemu.results.native import write_dump

__all__ = ["read_sets", "write_dump"]
