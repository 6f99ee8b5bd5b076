"""Steps whose figures can be worked out by hand."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tapeless
from tapeless.measure import timing
from tapeless.nn import ReversibleSequence

from helpers import Lambda

MIB = 2**20


def mebibyte(**options):
    return torch.ones(MIB // 4, **options)


def sines(x, count):
    for _ in range(count):
        x = x.sin()
    return x


def test_the_peak_is_above_what_was_alive_before():
    kept = mebibyte()
    assert tapeless.profile(lambda: (kept + kept, kept + kept, kept + kept)).peak_bytes == 3 * MIB
    assert tapeless.profile(lambda: sines(kept, 100)).peak_bytes == 2 * MIB


def test_memory_that_the_step_frees_first_is_credited():
    held = [mebibyte()]

    def step():
        held.clear()
        held.append(torch.empty(MIB // 4))

    assert tapeless.profile(step).peak_bytes == 0


def test_each_call_of_a_repeated_operation_counts():
    x = mebibyte(requires_grad=True)
    result = tapeless.profile(lambda: sines(x, 10).sum().backward())
    assert (result.saved_bytes, result.saved_tensors) == (10 * MIB, 10)


def test_views_count_once_and_parameters_not_at_all():
    layer, x = nn.Linear(512, 512), mebibyte(requires_grad=True)

    def step():
        matrix = x.view(512, 512)
        (layer(matrix).sum() + (matrix * matrix.T).sum()).backward()

    result = tapeless.profile(step)
    assert (result.saved_bytes, result.saved_tensors) == (MIB, 4)


def test_model_tells_weights_behind_an_alias():
    layer, x = nn.Linear(512, 512), mebibyte(requires_grad=True)

    def step():
        (x * layer.weight.detach().flatten()).sum().backward()

    assert tapeless.profile(step).saved_bytes == MIB
    assert tapeless.profile(step, model=layer).saved_bytes == 0


def test_micro_batches_do_not_add_up():
    x = mebibyte(requires_grad=True)
    result = tapeless.profile(lambda: [sines(x + i, 2).sum().backward() for i in range(3)])
    assert (result.saved_bytes, result.saved_tensors) == (2 * MIB, 6)


def test_checkpoint_holds_its_input():
    x = mebibyte(requires_grad=True)
    result = tapeless.profile(lambda: checkpoint(sines, x, 9, use_reentrant=False).sum().backward())
    assert result.saved_bytes == MIB


def test_the_tape_holds_two_states_its_arguments_and_its_anchors():
    x, gate = mebibyte(requires_grad=True), torch.ones(MIB // 8)
    branch = Lambda(lambda linear, x, gate=1: x * gate)
    model = ReversibleSequence([(branch, branch)] * 5)
    assert tapeless.profile(lambda: model(x).sum().backward()).saved_bytes == 2 * MIB
    assert tapeless.profile(lambda: model(x, gate=gate).sum().backward()).saved_bytes == 2.5 * MIB
    gate[0] = torch.inf  # One element of each half turns infinite, for 16 bytes each.
    result = tapeless.profile(lambda: model(x, gate=gate).sum().backward())
    assert result.saved_bytes == 2.5 * MIB + 32


def test_a_saved_sparse_tensor():
    sparse, x = torch.eye(10).to_sparse(), torch.ones(10, 1, requires_grad=True)
    assert tapeless.profile(lambda: (sparse @ x).sum().backward()).saved_bytes == 10 * (16 + 4)


def test_process_growth_sees_memory_that_is_no_tensor():
    def step():
        data = bytes([1]) * (64 * MIB)
        time.sleep(0.05)
        return len(data)

    result = tapeless.profile(step)
    assert result.peak_bytes == 0
    assert result.process_growth_bytes > 60 * MIB


def test_seconds_is_the_median_of_the_last_three_of_seven_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "time_once", lambda step, device: (step(), float(len(calls)))[1])
    result = tapeless.profile(lambda: calls.append(1))
    assert (len(calls), result.seconds) == (7, 6.0)
    assert "6.00 s" in str(result)


@pytest.mark.parametrize("failing_call", range(1, 6))
def test_an_error_comes_through_and_leaves_nothing_installed(failing_call):
    calls = []

    def step():
        calls.append(1)
        return 1 / (failing_call - len(calls))

    with pytest.raises(ZeroDivisionError):
        tapeless.profile(step)
    assert not torch.autograd._profiler_enabled()
    # torch.func refuses to run under saved-tensor hooks.
    assert torch.func.grad(torch.square)(torch.tensor(3.0)) == 6


def test_bad_input():
    with pytest.raises(TypeError, match="function of no arguments"):
        tapeless.profile(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model must be"):
        tapeless.profile(dict, model="gpt")
    with torch.profiler.profile(), pytest.raises(tapeless.TapelessError, match="another profiler"):
        tapeless.profile(dict)
