"""Anderson's step in C++. Between two calls of a small force, it is several times as quick."""

import struct

import numpy as np
import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.equilibrium import mixing
from tapeless.equilibrium import progress as verdicts
from tapeless.equilibrium.problem import Array
from tapeless.equilibrium.progress import Progress
from tapeless.ops.memory import dense_like, resolved

# `AndersonCall` of csrc/kernels.h: what holds for a whole solve, and what changes with each call.
_LASTING = struct.Struct("10q12d37P")
_CHANGING = struct.Struct("q5P")
# Less work than this does not repay waking a thread.
_NUMBERS_PER_THREAD = 2**13
_DOUBLES_IN_A_CACHE_LINE = 8


class NativeMixer:
    """Does what ``mixing.Mixer`` does, and writes its verdicts into the progress's own arrays."""

    def __init__(self, progress: Progress, step: Array, history: int) -> None:
        self._progress = progress
        self._length, self._slot = history, 0
        self._library = library.require()
        self._make_readable()
        state, tokens = progress.state, progress.groups.tokens
        groups, features = state.shape
        threads = min(state.numel() // _NUMBERS_PER_THREAD, groups // tokens)
        threads = max(1, min(threads, torch.get_num_threads()))
        scratch = (2 * history + 3) * history + _DOUBLES_IN_A_CACHE_LINE
        progress.best_state = state.clone()
        # The first step's differences, which read what is not yet written, are never used.
        self._matrices = (state.new_empty(groups, 2 * history + 2, features), progress.best_state)
        self._arrays = (
            *np.stack([step, step, step * mixing.SHORTEST_STEP]),
            *np.full((2, groups), np.inf),
            np.full(groups, mixing.FALLBACK_STEPS, np.int64),
            np.zeros(groups, np.int64),
            np.zeros(groups, np.int64),
            np.zeros((groups, history, history)),
            np.zeros((groups, history)),
            np.zeros((groups, history), bool),
            np.zeros((threads, scratch)),
            *(progress.step, progress.first_size, progress.least_scale, progress.most_scale),
            *(progress.unit, progress.enough, progress.known_gain),
            *(progress.steps, progress.step_limit, progress.limit_in_doubt),
            *(progress.size, progress.length, progress.best_size, progress.gain, progress.error),
            *(progress.stale_size, progress.stale),
            *(progress.met, progress.at_best, progress.at_floor, progress.doubted),
            *(progress.moving, progress.dead),
        )
        self._lasting = _LASTING.pack(
            *(library.DTYPE_CODES[state.dtype], groups, tokens, features, history),
            *(threads, scratch, mixing.PLAIN_STEPS, mixing.PATIENCE, verdicts.FLOOR_PATIENCE),
            *(mixing.PROGRESS, mixing.RIDGE, mixing.SETBACK, mixing.STALLED_TURN),
            *(mixing.SMOOTH_TURN, verdicts.MARGIN, verdicts.OVERSHOOT, verdicts.FLOOR_PROGRESS),
            *(progress.tol, progress.state_rounding, progress.force_rounding),
            progress.shortest_move,
            *(matrix.data_ptr() for matrix in self._matrices),
            *(array.ctypes.data for array in self._arrays),
        )

    def propose(self) -> Tensor:
        proposal = dense_like(self._progress.state)
        self._call(proposal.data_ptr(), 0, 0)
        self._slot = (self._slot + 1) % self._length
        return proposal

    def judge(self) -> None:
        self._make_readable()
        assert self._progress.last is not None
        self._call(0, *(each.data_ptr() for each in self._progress.last))
        self._progress.last = None

    def _make_readable(self) -> None:
        progress = self._progress
        progress.state = resolved(progress.state).contiguous()
        progress.force = resolved(progress.force).contiguous()

    def _call(self, *others: int) -> None:
        state, force = self._progress.state, self._progress.force
        changing = _CHANGING.pack(self._slot, state.data_ptr(), force.data_ptr(), *others)
        self._library.functions.tapeless_anderson(self._library.level, self._lasting + changing)
