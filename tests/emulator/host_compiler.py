"""Kernel source -> a shared library, by g++, with this folder's ptx/ in place of the real one."""

import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from autotune.builder.compiler import Binary
from autotune.errors import BuildError
from autotune.paths import KERNELS

HERE = Path(__file__).parent
CACHE = platformdirs.user_cache_path("autotune-emulator")
_COMMAND = ["g++", "-std=c++20", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fno-exceptions"]
_COMMAND += ["-ffp-contract=off", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic,-z,defs", f"-I{HERE}", f"-I{KERNELS}"]


@cache
def version():
    files = [Path(__file__), KERNELS / "types.cuh"]
    files += sorted(file for file in HERE.rglob("*") if file.suffix in (".h", ".cuh", ".cpp"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _library(name, source, *options):
    path = CACHE / f"{name}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = [*_COMMAND, "-o", path.with_suffix(".part"), "-xc++", "-", "-xnone", *options]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            if result.returncode:
                raise BuildError(f"g++ could not build the kernel:\n{result.stderr}")
            path.with_suffix(".part").rename(path)
    return path


@cache
def machine_library():
    source = "".join(f'#include "{file.name}"\n' for file in sorted(HERE.glob("*.cpp")))
    return _library(f"machine-{version()}", source, "-O3", "-fno-semantic-interposition")


def compile_for_host(source, target, key):
    """`key` covers the source, the kernel files and `version`. The cubin is the library's path."""
    included = "".join((KERNELS / name).read_text() for name in re.findall(r'#include "(.+)"', source))
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", source + included)
    source += "".join(f"\nEXPORT({name})" for name in kernels)
    # -I- hides the ptx/ beside a kernel file. The machine has its own handler for the sanitizer.
    options = ["-O0", "-I-", "-includebuiltins.h", "-fsanitize=alignment", "-nodefaultlibs"]
    options += [machine_library(), "-lm", "-lc"]
    return Binary(key, bytes(_library(key, source, *options)), registers=0, spill_bytes=0, serialised=False)
