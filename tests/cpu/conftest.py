import pytest

from local_backend.kernels.cpu import compiler
from local_backend.kernels.cpu.language import Processor
from local_backend.kernels.cpu.pool import ThreadPool


@pytest.fixture(scope="session", params=["host", "avx2"])
def pool(request):
    """Three threads, with this processor's own code and, where that is wider, with plain AVX2."""
    host = compiler.host()
    if request.param == "host":
        return ThreadPool(3)
    if host.lanes != 16:
        pytest.skip("this processor has no AVX-512, so its own code was just tested")
    return ThreadPool(3, Processor(host.triple, "haswell", "+avx2"))
