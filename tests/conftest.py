import pytest
import torch
from hypothesis import settings

import tapeless
from tapeless.backends import selection

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def needs_native():
    if reason := selection.obstacle("native", torch.device("cpu")):
        pytest.skip(reason)


@pytest.fixture(params=["reference", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("needs_native")
    with tapeless.use_backend(request.param):
        yield request.param


@pytest.fixture(params=[tapeless.Invert(), tapeless.Store()], ids=str)
def memory(request):
    return request.param
