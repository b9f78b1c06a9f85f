"""The CUDA driver, through cuda.bindings: devices, loaded kernels and tensor maps."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import UUID

from autotune.builder.compiler import Binary, compiler_version
from autotune.builder.toolchain import Toolchain, kernel_source_hash
from autotune.device import STANDS_IN, Device, arch_name
from autotune.errors import GpuError, InputError

_PLACEHOLDER_ADDRESS = 1 << 20  # each call sets the real one


@cache
def api() -> Any:
    """cuda.bindings.driver, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise GpuError(f"no NVIDIA driver could be loaded: {str(error).splitlines()[0]}") from error
    if status:
        raise GpuError(f"no usable GPU: the driver says {status.name}")
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns (status, value)."""
    if result[0]:
        raise GpuError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


def device_count() -> int:
    try:
        return int(checked(api().cuDeviceGetCount()))
    except GpuError:
        return 0


@cache
def describe_device(ordinal: int) -> Device:
    cuda = api()
    if not 0 <= ordinal < device_count():
        raise GpuError(f"there is no GPU {ordinal}; the driver sees {device_count()}")
    handle = checked(cuda.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cuda.cuDeviceGetAttribute(which, handle)))

    from autotune.search_spaces import ARCHITECTURES

    name = checked(cuda.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
    arch = f"sm{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
    shared_bytes = 0 if arch in ARCHITECTURES else attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    # Both names change, so that what is timed this way serves neither GPU.
    if (other := arch_name(os.environ.get("AUTOTUNE_ARCH") or arch)) != arch:
        if other not in ARCHITECTURES:
            raise InputError(f"AUTOTUNE_ARCH must be one of {', '.join(ARCHITECTURES)}, not {other!r}")
        name, arch, shared_bytes = f"{name} as {other}", f"{other}{STANDS_IN}{arch}", 0
    return Device(
        name=name,
        arch=arch,
        shared_bytes=shared_bytes,
        sms=attribute("MULTIPROCESSOR_COUNT"),
        clock_mhz=attribute("CLOCK_RATE") // 1000,
        memory_gb_per_s=2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8_000_000,
        l2_bytes=attribute("L2_CACHE_SIZE"),
    )


def device_uuid(ordinal: int) -> str:
    """As NVML spells it."""
    handle = checked(api().cuDeviceGet(ordinal))
    return f"GPU-{UUID(bytes=checked(api().cuDeviceGetUuid(handle)).bytes)}"


def current_toolchain() -> Toolchain:
    version = checked(api().cuDriverGetVersion())
    return Toolchain(compiler_version(), f"CUDA {version // 1000}.{version % 1000 // 10}", kernel_source_hash())


class Gpu:
    """A device's primary context, which CuPy and PyTorch use too, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        self.cuda, self.device = api(), describe_device(ordinal)
        self.context = checked(self.cuda.cuDevicePrimaryCtxRetain(checked(self.cuda.cuDeviceGet(ordinal))))
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, str], Any] = {}
        self._loading = threading.Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and allows loading even while some stream is being captured."""
        cuda = self.cuda
        checked(cuda.cuCtxPushCurrent(self.context))
        mode = checked(cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    def function(self, binary: Binary, name: str, shared_bytes: int) -> Any:
        cuda = self.cuda
        with self._loading, self.current():
            if binary.key not in self._modules:
                self._modules[binary.key] = checked(cuda.cuModuleLoadData(binary.cubin))
            if (binary.key, name) not in self._functions:
                function = checked(cuda.cuModuleGetFunction(self._modules[binary.key], name.encode()))
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[binary.key, name] = function
            return self._functions[binary.key, name]

    def resident_clusters(self, function: Any, threads: int, shared_bytes: int, cluster: int) -> int:
        with self.current():
            if cluster == 1:
                blocks = self.cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)
                return int(checked(blocks)) * self.device.sms
            config = launch_config(cluster, threads, shared_bytes, cluster, dependent=False)
            return int(checked(self.cuda.cuOccupancyMaxActiveClusters(function, config)))


@cache
def gpu_at(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def launch_config(blocks: int, threads: int, shared_bytes: int, cluster: int, dependent: bool) -> Any:
    cuda, attributes = api(), []
    if cluster > 1:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
    if dependent:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def encode_tiled_map(
    address: int,
    element_type: str,
    extents: Sequence[int],
    stride_bytes: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    promotion: int,
) -> Any:
    """Writes a map at a 64-byte aligned host address, and returns the handle by which its base is replaced."""
    cuda = api()
    shape = [cuda.cuuint32_t(side) for side in box], [cuda.cuuint32_t(1)] * len(extents)
    return _encode(cuda.cuTensorMapEncodeTiled, address, element_type, extents, stride_bytes, shape, swizzle, promotion)


def encode_im2col_map(
    address: int,
    element_type: str,
    extents: Sequence[int],
    stride_bytes: Sequence[int],
    axes: Sequence[tuple[int, int, int]],
    box: tuple[int, int],
    promotion: int,
) -> Any:
    """`axes` has each spatial axis's lower corner, upper corner and stride; `box` is (channels, pixels)."""
    cuda, (lower, upper, strides) = api(), zip(*axes, strict=True)
    shape = list(lower), list(upper), *box, [cuda.cuuint32_t(stride) for stride in (1, *strides, 1)]
    return _encode(cuda.cuTensorMapEncodeIm2col, address, element_type, extents, stride_bytes, shape, 128, promotion)


def _encode(
    encode: Any,
    address: int,
    element_type: str,
    extents: Sequence[int],
    stride_bytes: Sequence[int],
    shape: Sequence[Any],
    swizzle: int,
    promotion: int,
) -> Any:
    cuda = api()
    encoded = checked(
        encode(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element_type}"),
            len(extents),
            _PLACEHOLDER_ADDRESS,
            [cuda.cuuint64_t(extent) for extent in extents],
            [cuda.cuuint64_t(stride) for stride in stride_bytes],
            *shape,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle > 16 else "NONE")),
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(address, encoded.getPtr(), 128)
    return cuda.CUtensorMap(_ptr=address)
