"""Self-contained folders that run a matrix instruction on a GPU and capture its bits."""

from mxemu.probes.kits.folder import kit_files, make_folder, vector_files, write_folder
from mxemu.probes.kits.table import NoKitError, kit_units, signature_name, unit_name

__all__ = [
    "NoKitError",
    "kit_files",
    "kit_units",
    "make_folder",
    "signature_name",
    "unit_name",
    "vector_files",
    "write_folder",
]
