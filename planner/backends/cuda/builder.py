"""The builder that users get: the IR's own, which can also hand out its kernel."""

from tileproof.planner.backends.cuda.kernel import CudaKernel
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.kinds import with_checked_arguments


@with_checked_arguments
class KernelBuilder(Builder):
    _reuses_names = False  # so that a variable which is kept past its block is refused

    def kernel(self, arch: str = "sm_90") -> CudaKernel:
        """The kernel, ready for `tp.verify`, `.simulate`, `.source` and a call."""
        return CudaKernel(self.module(arch))
