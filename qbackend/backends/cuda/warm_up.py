"""Does the slow first steps of Triton and cuBLAS on a thread of their own, while a load reads its model."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import torch
import torch.nn.functional as F

_started: list[Future[None]] = []


@cache
def start_warm_up(device: torch.device) -> None:
    # Imported on this thread, since Triton's modules import each other in cycles.
    import triton.compiler  # noqa: F401
    from triton.runtime import cache as triton_cache

    def work() -> None:
        """A failure here is of no matter: it comes again in the real work."""
        if hasattr(triton_cache, "triton_key"):  # from Triton 3.5 on
            triton_cache.triton_key()  # hashes hundreds of megabytes, and is part of every kernel's cache key
        x = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
        F.linear(x, x)

    executor = ThreadPoolExecutor(1)
    _started.append(executor.submit(work))
    executor.shutdown(wait=False)


def finish_warm_up() -> None:
    """Wait for it. Otherwise each thread that compiles a kernel would hash Triton's files for itself."""
    wait(_started)
