"""out = a @ w.T in bf16, by any candidate: checked against float64, then timed as CUDA graphs, in turns."""

from functools import partial

import torch

from tileproof.planner.runtime.driver import get_device
from tileproof.planner.runtime.timing import input_sets, time_launches

TOLERANCE = 1e-2


class Product:
    """Random inputs that together exceed L2. A candidate is a function of a set's index and a stream's handle."""

    def __init__(self, m, n, k):
        count = input_sets(2 * (m * k + n * k + m * n))
        self.a, self.w, self.out = (
            torch.randn(count, *shape, device="cuda", dtype=torch.bfloat16)
            for shape in ((m, k), (n, k), (m, n))
        )
        self.pointers = [
            [x.data_ptr() for x in arrays] for arrays in zip(self.a, self.w, self.out, strict=True)
        ]
        self.reference = self.a[0].double() @ self.w[0].double().T

    def torch_mm(self, index, stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
            torch.mm(self.a[index], self.w[index].T, out=self.out[index])

    def planned(self, kernel):
        sizes = kernel.runner.signature.read_sizes({"a": self.a[0].shape, "b": self.w[0].T.shape})
        sized = kernel.runner.sized(get_device(), sizes)
        workspace = torch.empty(sized.workspace_bytes, device="cuda", dtype=torch.uint8)
        return partial(self._launch, sized, workspace)

    def _launch(self, sized, workspace, index, stream):
        sized.prepare((*self.pointers[index], workspace.data_ptr(), stream))()

    def is_right(self, candidate):
        self.out[0].fill_(float("nan"))
        candidate(0, 0)
        return bool((self.out[0].double() - self.reference).norm() < TOLERANCE * self.reference.norm())

    def time(self, candidates, rounds=9, round_ms=2):
        """Microseconds by name."""
        if wrong := [name for name, candidate in candidates.items() if not self.is_right(candidate)]:
            raise RuntimeError(f"wrong results from {wrong}")
        times = time_launches(candidates, len(self.a), rounds=rounds, round_ms=round_ms)
        return {name: timing.us for name, timing in times.items()}

    def fastest(self, candidates, count):
        """A short screening, so that only a few are timed at length."""
        times = self.time(candidates, 3, 0.5)
        return {name: candidates[name] for name in sorted(times, key=times.get)[:count]}
