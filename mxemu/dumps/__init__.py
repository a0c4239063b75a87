"""Files of results and of matrices: reading, writing and verification."""

from mxemu.dumps.discover import read_sets
from mxemu.dumps.native import write_dump

__all__ = ["read_sets", "write_dump"]
