"""The only code that knows of CUDA graphs."""

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch


class CudaCapturer:
    """Its graphs share their scratch memory. They must run one at a time, and keep no result there.

    Keep it alive after a failure: torch's allocators may still point to the graph that failed.
    """

    def __init__(self) -> None:
        self._latest: torch.cuda.CUDAGraph | None = None

    @functools.cached_property
    def _shared(self) -> tuple[torch.cuda.Stream, Any]:
        gc.collect()  # freeing an old graph in the middle of a capture would break it
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        stream, memory = self._shared
        graph = self._latest = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # When a capture breaks, torch.cuda.graph does not restore the stream. This outer block does.
        with torch.cuda.stream(stream):
            step()  # Triton compiles, and cuBLAS makes this stream's workspace: neither may happen in a capture
            try:
                # By default, a CUDA call in any other thread would break the capture.
                with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                    step()
            except Exception:
                # Older torch leaves its allocator in capture mode then (pytorch#180395), and it frees no memory.
                with contextlib.suppress(Exception):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), memory)
                raise
        return graph.replay
