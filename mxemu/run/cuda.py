"""Stand-ins for `torch.cuda`: one GPU, on which all work is done by the time that a call returns."""

import math
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, NoReturn, Self

import torch

from mxemu.errors import MxemuError
from mxemu.run import report
from mxemu.run.callers import calling_module, sees_the_gpu
from mxemu.run.environment import GPU_VARIABLE
from mxemu.triton.devices import GIB, KIB, MAX_THREADS_PER_BLOCK, MIB, Gpu, gpu_named
from mxemu.triton.driver import untimed

CUDA_0 = torch.device("cuda", 0)

# The releases that `torch.version` names. They are the first that know every GPU here.
_CUDA_RELEASE, _HIP_RELEASE = "13.0", "7.0.0"


class RefusedError(MxemuError, RuntimeError):
    """The program needs something that `mxemu run` cannot provide."""


@cache
def presented_gpu() -> Gpu:
    return gpu_named(os.environ[GPU_VARIABLE])


def is_amd() -> bool:
    return presented_gpu().chip.vendor == "AMD"


def check_device(device: Any = None) -> None:
    """Refuse any GPU but the first."""
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if isinstance(index, int) and index > 0:
        raise RefusedError(
            f"mxemu run presents one GPU, cuda:0, and cannot run a program that needs cuda:{index}"
        )


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RefusedError(f"mxemu run cannot emulate {what}")

    return refuse


class CudaGraph:
    """A class, since programs name it in annotations."""

    __init__ = refusal("CUDA graphs, which record kernels without running them")


class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns. A figure that mxemu does not know is absent."""

    def __init__(self, device: Any = None) -> None:
        check_device(device)
        gpu = presented_gpu()
        product, limits = gpu.product, gpu.limits
        self.name = product.name
        self.major, self.minor = gpu.capability
        self.gcnArchName = product.name
        if is_amd():
            self.gcnArchName = gpu.target + (":sramecc+:xnack-" if gpu.target.startswith("gfx9") else "")
        self.multi_processor_count = product.processors
        self.warp_size = gpu.warp_size
        self.max_threads_per_block = MAX_THREADS_PER_BLOCK
        self.max_threads_per_multi_processor = limits.threads_per_processor
        self.regs_per_multiprocessor = limits.registers_per_block
        # On NVIDIA's GPUs, a kernel must opt in to get more than 48 KiB.
        self.shared_memory_per_block = limits.shared_per_block if is_amd() else 48 * KIB
        self.shared_memory_per_block_optin = limits.shared_per_block
        self.shared_memory_per_multiprocessor = limits.shared_per_processor
        self.is_multi_gpu_board = 0
        self.is_integrated = int(product.memory_gib is None)
        if product.memory_gib is None:
            self.total_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        else:
            self.total_memory = product.memory_gib * GIB
        if product.l2_mib is not None:
            self.L2_cache_size = int(product.l2_mib * MIB)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"mxemu run does not know the {name} of {presented_gpu().product.name}")

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )


def device_name(device: Any = None) -> str:
    return DeviceProperties(device).name


def device_capability(device: Any = None) -> tuple[int, int]:
    check_device(device)
    return presented_gpu().capability


def has_bf16(including_emulation: bool = True) -> bool:
    return including_emulation or is_amd() or presented_gpu().capability >= (8, 0)


def has_tf32() -> bool:
    gpu = presented_gpu()
    return gpu.target in ("gfx942", "gfx950") if is_amd() else gpu.capability >= (8, 0)


class VersionModule(ModuleType):
    """`torch.version`, where programs tell CUDA from ROCm."""

    @property
    def cuda(self) -> Any:
        if sees_the_gpu(calling_module()):
            return None if is_amd() else _CUDA_RELEASE
        return vars(self)["cuda"]

    @property
    def hip(self) -> Any:
        if sees_the_gpu(calling_module()):
            return _HIP_RELEASE if is_amd() else None
        return vars(self)["hip"]


class DeviceGuard(AbstractContextManager[None]):
    def __init__(self, device: Any) -> None:
        check_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class CudaEvent:
    def __init__(self, *_: object, **__: object) -> None:
        self.device = CUDA_0

    def record(self, stream: object = None) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: object) -> float:
        note_timing()
        return math.nan


class CudaStream:
    cuda_stream = stream_id = device_index = priority = 0
    device = CUDA_0

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def wait_event(self, event: CudaEvent) -> None:
        pass

    def wait_stream(self, stream: "CudaStream") -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        return event or CudaEvent()


DEFAULT_STREAM = CudaStream()


# Times and memory, of which no figure is invented


def note_timing(*_: object, **__: object) -> None:
    report.note(report.NOT_MEASURED, "timings are NaN, and benchmarks and profiles are skipped")


def untimed_benchmark(*args: Any, **kwargs: Any) -> Any:
    note_timing()
    return untimed(*args, **kwargs)


def no_memory_used(device: Any = None) -> int:
    report.note(report.NOT_MEASURED, "the GPU's memory is not counted, so all of it shows as free")
    return 0


def memory_statistics(device: Any = None) -> dict[str, int]:
    no_memory_used()
    return defaultdict(int)


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    no_memory_used()
    return "mxemu run does not count the GPU's memory."


def free_and_total_memory(device: Any = None) -> tuple[int, int]:
    total = DeviceProperties(device).total_memory
    return total - no_memory_used(), total


# What needs more than this one GPU's arithmetic


def without_nccl(init_process_group: Callable[..., None]) -> Callable[..., None]:
    def init(backend: object = None, *args: Any, **kwargs: Any) -> None:
        if "nccl" in str(backend).lower():
            raise RefusedError(
                "mxemu run presents one GPU, and cannot emulate NCCL, which joins several GPUs"
            )
        init_process_group(backend, *args, **kwargs)

    return init


def without_gpu_code(load: Callable[..., Any]) -> Callable[..., Any]:
    """For `cpp_extension.load` and `load_inline`. An extension in C++ alone is built as usual."""

    def load_cpp(name: str, sources: Any = (), *args: Any, **kwargs: Any) -> Any:
        if load.__name__ == "load_inline":
            has_gpu_code = bool(kwargs.get("cuda_sources") or (args and args[0]))
        else:
            files = [sources] if isinstance(sources, str) else sources
            has_gpu_code = any(str(file).endswith((".cu", ".hip")) for file in files)
        if has_gpu_code or kwargs.get("with_cuda"):
            raise RefusedError(
                f"mxemu run cannot emulate the CUDA extension {name!r}: only PyTorch and Triton"
            )
        return load(name, kwargs.pop("cpp_sources", sources), *args, **kwargs)

    return load_cpp
