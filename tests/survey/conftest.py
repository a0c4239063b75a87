from tests.probes.kits.conftest import built, gpu, in_an_empty_folder, server

__all__ = ["built", "gpu", "in_an_empty_folder", "server"]
