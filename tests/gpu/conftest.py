import warnings

import pytest
import torch

import tapeless
from tapeless.backends import gpu


@pytest.fixture(params=["cuda", "cuda without Triton", "cpu"])
def device(request):
    """The last shows that the test itself is sound, where there is no GPU."""
    device = torch.device(request.param.split()[0])
    if request.param == "cuda":
        yield device
    else:
        with tapeless.use_backend("reference"):
            yield device


@pytest.fixture(autouse=True)
def _on_a_gpu(request):
    """A kernel that fails its trial would otherwise let the reference pass in its place."""
    where = getattr(request.node, "callspec", None) and request.node.callspec.params.get("device")
    if where != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if where in (None, "cuda") and (reason := gpu.obstacle(torch.device("cuda"))):
        pytest.skip(reason)
    with warnings.catch_warnings():
        # A checkout that is not built has no native library, for the CPU's side of a comparison.
        warnings.filterwarnings("error", "Using the slower reference(?!.*native library)")
        yield
