from tests.probes.conftest import in_an_empty_folder
from tests.probes.kits.conftest import built, gpu, server

__all__ = ["built", "gpu", "in_an_empty_folder", "server"]
