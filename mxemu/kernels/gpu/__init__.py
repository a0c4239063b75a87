"""The GPU path: a unit's datapath as a Triton kernel, in ordinary arithmetic. It has never run on a GPU.

Importing this package needs neither PyTorch nor Triton.
"""

from mxemu.kernels.gpu.devices import Device, DeviceError, DeviceLike, device_named
from mxemu.kernels.gpu.launch import fma, on_device
from mxemu.kernels.gpu.product import multiply

__all__ = ["Device", "DeviceError", "DeviceLike", "device_named", "fma", "multiply", "on_device"]
