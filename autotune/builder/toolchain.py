"""What built and ran a kernel, so that a stored time can be told to be stale."""

import hashlib
from functools import cache

import msgspec

from autotune import paths


class Toolchain(msgspec.Struct, frozen=True):
    compiler: str
    driver: str
    kernel_source: str


@cache
def kernel_source_hash() -> str:
    """Changes with any kernel file or source generator, and is the same in a checkout and in a wheel."""
    digest = hashlib.sha256()
    for folder, pattern in ((paths.KERNELS, "**/*"), (paths.PACKAGE / "builder", "*_source.py")):
        for file in sorted(folder.glob(pattern)):
            if file.is_file():
                digest.update(b"%b\0%b\0" % (bytes(file.relative_to(folder)), file.read_bytes()))
    return digest.hexdigest()[:16]
