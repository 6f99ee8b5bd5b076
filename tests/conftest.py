import dataclasses
import gc

import pytest
import torch
from hypothesis import settings

import tapeless
from tapeless.backends import library, selection

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Hides earlier objects from the collector, which takes a second to walk all the imports."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(params=["reference", *library.INSTRUCTION_SETS])
def kernel(request, monkeypatch):
    """A back end in use, with the native library held to each instruction set in turn."""
    name = "reference"
    if request.param != name:
        name = "native"
        request.getfixturevalue("needs_native")
        level = library.INSTRUCTION_SETS.index(request.param)
        if level > library.load().level:
            pytest.skip(f"this processor lacks {request.param}")
        held = dataclasses.replace(library.load(), level=level)
        monkeypatch.setattr(library, "load", lambda: held)
    with tapeless.use_backend(name):
        yield name


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    earlier = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(earlier)


@pytest.fixture(params=[tapeless.Invert(), tapeless.Store(), tapeless.Recompute(2, 2)], ids=str)
def memory(request):
    return request.param
