"""Tiles are used where they give the same gradients, and nowhere else."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tapeless import Recompute, ReplayError
from tapeless.nn import Chain

from helpers import WIDTH, Lambda, assert_like_sequential, mlp, one_step

TILED = Recompute(tiles=2)


def batch(rows=4):
    return torch.randn(rows, 3, WIDTH).double()


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dims):
        ctx.dims = dims
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm(dim=ctx.dims, keepdim=True), None


def zero_initialised(function):
    layer = Lambda(function)
    nn.init.zeros_(layer.linear.weight)
    return layer


def with_capacity(linear, x):
    """Two samples never fill it."""
    return linear(x) * ((x[..., :1] > -9).cumsum(0) <= 3)


def hooked():
    layer = mlp()
    layer[0].register_forward_hook(lambda module, args, output: output - output.mean())
    return layer


REFUSED = {
    "a mean": (lambda: Lambda(lambda f, x: f(x - x.mean(0))), "interact"),
    "a running sum": (lambda: Lambda(lambda f, x: f(x.cumsum(0))), "interact"),
    "a running sum from the end": (
        lambda: Lambda(lambda f, x: f(x.flip(0).cumsum(0).flip(0))),
        "interact",
    ),
    "the batch's size": (lambda: Lambda(lambda f, x: f(x) / len(x)), "interact"),
    "behind a zero weight": (
        lambda: zero_initialised(lambda f, x: x + f(x - x.mean(0))),
        "interact",
    ),
    "in the gradient alone": (
        lambda: Lambda(lambda f, x: f(x) + x.mean() - x.mean().detach()),
        "interact",
    ),
    "in a custom backward": (
        lambda: Lambda(lambda f, x: Normalised.apply(f(x), None)),
        "in backward",
    ),
    "time first": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0), "interact"),
    "a capacity": (lambda: Lambda(with_capacity), "decides something"),
    "a capacity, through a buffer": (
        lambda: Lambda(lambda f, x: with_capacity(f, torch.empty(x.shape).double().copy_(x))),
        "decides something",
    ),
    "a branch on values": (
        lambda: Lambda(lambda f, x: f(x) * (2 if x.max() > 9 else 1)),
        "decides",
    ),
    "batch norm": (lambda: nn.BatchNorm1d(3), "updates its state"),
    "batch norm without state": (lambda: nn.BatchNorm1d(3, track_running_stats=False), "interact"),
    "instance statistics": (
        lambda: nn.InstanceNorm1d(3, track_running_stats=True),
        "updates its state",
    ),
    "dropout": (nn.Dropout, "draws random numbers"),
    "attention dropout": (
        lambda: Lambda(lambda f, x: F.scaled_dot_product_attention(f(x), x, x, dropout_p=0.5)),
        "random",
    ),
    "a hook": (hooked, "has a hook"),
    "a table of zeros by place": (
        lambda: zero_initialised(lambda f, x: x + f.weight[: len(x), None]),
        "place in the batch",
    ),
    "a faint signal by place": (
        lambda: Lambda(lambda f, x: f(x) + 1e-8 * torch.arange(len(x))[:, None, None]),
        "place in the batch",
    ),
    "the batch merged": (lambda: mlp(nn.Flatten(0, 1)), "dimension 0 is not the batch"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_such_a_layer_runs_whole_and_says_why(case):
    make, reason = REFUSED[case]
    with pytest.warns(UserWarning, match=f"layer 1 .*{reason}.*whole batch"):
        assert_like_sequential([mlp(), make(), mlp()], batch(), TILED)


ACCEPTED = {
    "a transformer layer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(3).eval(),
    "dropout in eval mode": lambda: nn.Dropout().eval(),
    "a custom backward by sample": lambda: Lambda(lambda f, x: Normalised.apply(f(x), (1, 2))),
    "an in-place activation": lambda: mlp(nn.ReLU(inplace=True)),
    "a mask from the positions": lambda: Lambda(
        lambda f, x: f(x) * (torch.arange(3.0) > 0)[:, None]
    ),
    "a token put before each sample": lambda: Lambda(
        lambda f, x: torch.cat([f.bias.expand(len(x), 1, -1).tanh(), f(x)], 1)
    ),
    "an initial state": lambda: Lambda(lambda f, x: x + f(torch.zeros(len(x), 1, WIDTH).double())),
    "a view": lambda: nn.Flatten(0, 1),
    "group norm": lambda: nn.GroupNorm(3, 3),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_ordinary_layers_are_tiled(case):
    with warnings.catch_warnings(action="error"):
        assert_like_sequential([mlp(), ACCEPTED[case](), mlp()], batch(5), Recompute(tiles=3))


@pytest.mark.parametrize(
    ("rows", "tiles", "sizes"), [(5, 3, [1, 2, 2]), (2, 8, [1, 1]), (1, 4, [1])]
)
def test_the_batch_is_cut_evenly(rows, tiles, sizes):
    seen = []
    layer = Lambda(lambda linear, x: (seen.append(len(x)), linear(x))[1])
    chain = Chain([layer], memory=Recompute(tiles=tiles)).double()
    chain(batch(rows))
    seen.clear()
    one_step(chain, batch(rows))
    assert seen == [*sizes, *reversed(sizes)]


def test_arguments_with_a_batch_are_cut_and_the_others_are_not():
    def layer(linear, x, mask, pair, table):
        return (linear(x) * pair[0] + pair[1] + table).masked_fill(mask, 0).tanh()

    arguments = {
        "mask": torch.rand(4, 3, 1) < 0.3,
        "pair": (batch().requires_grad_(), batch(1).requires_grad_()),
        "table": torch.randn(3, WIDTH),
    }
    with warnings.catch_warnings(action="error"):
        assert_like_sequential([Lambda(layer), Lambda(layer)], batch(), TILED, **arguments)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, other: x + other[:, 0],
        lambda x, other: x + other[0],
        lambda x, other: x * other.float().mean(),
    ],
    ids=["along the tokens", "its first row", "a mean of ones"],
)
@pytest.mark.parametrize("other", [torch.ones(3, 1, 1, dtype=torch.bool)])
def test_an_argument_that_only_seems_to_have_a_batch(use, other):
    layer = Lambda(lambda linear, x, other: use(linear(x), other))
    with pytest.warns(UserWarning, match="whole batch"):
        assert_like_sequential([layer], batch(3), TILED, other=other)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * (n / n.max())[:, None, None],
        lambda x, n: x * (n / n.float().amax(-1))[:, None, None],
        lambda x, n: x * n.sort(descending=True).values[0],
        lambda x, n: x[:, : n.max()],
        lambda x, n: x.tanh() if (n > 2).any() else x,
    ],
)
def test_statistics_of_integers_that_the_first_samples_do_not_set(use):
    layer = Lambda(lambda linear, x, n: use(linear(x), n))
    with pytest.warns(UserWarning, match="interact.*whole batch"):
        assert_like_sequential([layer], batch(), TILED, n=torch.tensor([1, 1, 1, 3]))


def test_an_embedding_that_scales_by_frequency():
    layers = [nn.Embedding(3, WIDTH, scale_grad_by_freq=True), mlp()]
    with pytest.warns(UserWarning, match="counts its tokens"):
        assert_like_sequential(layers, torch.randint(3, (4, 5)), TILED)


def test_a_layer_that_passes_on_the_input_of_only_some_tiles():
    layer = Lambda(lambda linear, x, skip: x if skip.tolist()[0] else linear(x))
    first = Lambda(lambda linear, x, skip: linear(x))
    skip = torch.tensor([False, False, True, True])
    chain, x = Chain([first, layer, first], memory=Recompute(1, 2)).double(), batch()
    # The trial's flipped flag would give the layer away, so it is tried on another.
    layer.function, function = first.function, layer.function
    chain(x, skip=skip)
    layer.function = function
    hidden = first.linear(x)
    expected = first.linear(torch.cat([layer.linear(hidden[:2]), hidden[2:]]))
    outcomes = [
        (y, torch.autograd.grad(y.square().sum(), list(chain.parameters())))
        for y in (chain(x, skip=skip), expected)
    ]
    torch.testing.assert_close(*outcomes)


def test_tiles_whose_outputs_differ_in_shape_are_refused():
    layer = Lambda(lambda linear, x: linear(x)[:, : 2 + (len(x) > 2)])
    with pytest.raises(ReplayError, match=r"different shapes for different tiles.*tiles=1"):
        Chain([layer], memory=TILED).double()(batch(5))


def test_a_change_of_mode_or_option_is_tried_afresh():
    dropout = nn.Dropout(0.5).eval()
    chain = Chain([mlp(dropout)], memory=TILED).double()
    for change, is_tiled in (
        (dropout.eval, True),
        (dropout.train, False),
        (lambda: setattr(dropout, "p", 0.0), True),
    ):
        change()
        with warnings.catch_warnings(record=True, action="always") as caught:
            one_step(chain, batch())
        assert (not caught) == is_tiled


def test_random_numbers_that_a_layer_starts_to_draw_later_are_refused():
    rate = [0.0]
    chain = Chain([Lambda(lambda linear, x: F.dropout(linear(x), rate[0]))], memory=TILED).double()
    one_step(chain, batch())
    rate[0] = 0.5
    with pytest.raises(ReplayError, match="drew random numbers in tiles"):
        chain(batch())


def test_side_losses_in_an_outer_list_are_refused():
    losses = []
    layer = Lambda(lambda linear, x: (losses.append(x.mean()), linear(x))[1])
    with pytest.raises(ReplayError, match=r"one for each tile\. Pass tiles=1"):
        Chain([layer], memory=TILED).double()(batch())
