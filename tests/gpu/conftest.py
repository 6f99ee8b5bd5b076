import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _on_a_gpu():
    """A kernel that fails its trial would otherwise let the reference pass in its place."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    pytest.importorskip("triton")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using the slower reference")
        yield
