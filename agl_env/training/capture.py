"""CUDA graph replay, and the random inputs of a replayed function."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import torch


class CapturedFunction[T]:
    """Runs `function` eagerly at the first call, and replays it as a CUDA graph afterwards.

    `function` must have static shapes, never synchronise with the host, read its inputs from
    tensors that stay allocated, and update its state in place. Each replay overwrites the tensors
    that the call returns. With `enabled` false, or off CUDA, every call is eager.

    Attributes:
        capture_seconds: The time that the capture took.
    """

    def __init__(self, function: Callable[[], T], device: torch.device, enabled: bool) -> None:
        self.function, self.device = function, device
        self.enabled = enabled and device.type == "cuda"
        self.capture_seconds = 0.0
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> T:
        if not self.enabled:
            return self.function()
        with torch.cuda.device(self.device):
            if self._stream is None:
                return self._warm_up()
            graph = self._graph or self._capture_graph()
            graph.replay()
        return self._outputs

    def _warm_up(self) -> T:
        """Allocate optimizer state and library workspaces on the stream that will be captured."""
        self._stream = stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function()
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        start_time = time.perf_counter()
        self._graph = graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._outputs = self.function()
        self.capture_seconds = time.perf_counter() - start_time
        return graph


class UniformBuffer:
    """`values`, float64 [T, size] in [0, 1), drawn on the device from one stream per trial."""

    def __init__(self, trial_count: int, size: int, device: torch.device) -> None:
        self.values = torch.full((trial_count, size), 0.5, dtype=torch.float64, device=device)
        self._streams: list[tuple[torch.Tensor, torch.Generator]] = []

    def seed_streams(self, rngs: Mapping[int, np.random.Generator]) -> None:
        """Start the stream of each trial from its NumPy generator."""
        device = self.values.device
        self._streams = [
            (self.values[trial], torch.Generator(device).manual_seed(int(rng.integers(2**63))))
            for trial, rng in rngs.items()
        ]

    def draw_values(self) -> None:
        for row, generator in self._streams:
            row.uniform_(generator=generator)
