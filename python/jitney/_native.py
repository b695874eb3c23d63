"""Loads the compiled libraries, which registers the operators."""

import re
from pathlib import Path

import torch

try:
    from jitney._build import TORCH_VERSION

    if re.split(r"[^\d.]|\.dev", torch.__version__)[0] != TORCH_VERSION:
        raise ImportError(
            f"this jitney was built for torch {TORCH_VERSION}, and torch {torch.__version__} is "
            f"installed. Run `pip install torch=={TORCH_VERSION}`, or build jitney again with "
            "`pip install --no-build-isolation`"
        )
    import jitney._C as native
except ModuleNotFoundError as error:
    raise ImportError(
        "jitney's compiled part is missing. Run `pip install .` in its source folder, and import "
        "it from outside that folder's python/"
    ) from error

try:
    native.cpu_capability()
except ValueError as error:
    raise ImportError(str(error)) from None

_PREFIX = Path(native.__file__).parent

#: For ``CMAKE_PREFIX_PATH``, so that ``find_package(jitney)`` finds this installation.
cmake_prefix_path = str(_PREFIX / "lib" / "cmake")
#: For other build systems: the folder that holds ``jitney/ops.h``, and the linker flags.
include_path = str(_PREFIX / "include")
link_flags = [f"-L{_PREFIX / 'lib'}", f"-Wl,-rpath,{_PREFIX / 'lib'}", "-ljitney_ops"]


def cpu_capability() -> str:
    """The kernels in use: ``generic``, ``avx2``, ``avx512`` or ``avx512_vnni``."""
    return native.cpu_capability()


def has_cuda_kernels() -> bool:
    """Whether this build has CUDA kernels. Without them, the operators use ATen on a GPU."""
    return native.has_cuda_kernels()


def thread_budget() -> int:
    """The number of threads that all model calls share: by default, the usable cores."""
    return native.thread_budget()


def set_thread_budget(threads: int) -> None:
    """Sets how many threads all model calls share. ``torch.set_num_threads`` caps each call."""
    native.set_thread_budget(threads)
