"""Anderson's step in C++. Between two calls of a small force, it is several times as quick."""

import struct

import numpy as np
import torch
from torch import Tensor

from tapeless.backends import library
from tapeless.equilibrium import mixing
from tapeless.equilibrium.progress import Progress
from tapeless.ops.memory import dense_like, resolved

# `AndersonCall` of csrc/kernels.h: what holds for a whole solve, and what changes with each step.
_LASTING = struct.Struct("10q5d8P")
_CHANGING = struct.Struct("q9P")
# Less work than this does not repay waking a thread.
_NUMBERS_PER_THREAD = 2**13
_DOUBLES_IN_A_CACHE_LINE = 8


class NativeMixer:
    """Does what ``mixing.Mixer`` does."""

    def __init__(self, progress: Progress, step: float, history: int) -> None:
        self._progress = progress
        self._length, self._slot = history, 0
        self._library = library.require()
        state, tokens = progress.state, progress.tokens
        groups, features = state.shape
        threads = min(state.numel() // _NUMBERS_PER_THREAD, groups // tokens)
        threads = max(1, min(threads, torch.get_num_threads()))
        scratch = (2 * history + 3) * history + _DOUBLES_IN_A_CACHE_LINE
        # The first step's differences, which read what is not yet written, are never used.
        self._history = state.new_empty(groups, 2 * history + 2, features)
        self._records = (
            np.full(groups, float(step)),
            np.zeros(groups, np.int64),
            np.zeros(groups, np.int64),
            np.zeros((groups, history, history)),
            np.zeros((groups, history)),
            np.zeros((groups, history), bool),
            np.zeros((threads, scratch)),
        )
        self._lasting = _LASTING.pack(
            *(library.DTYPE_CODES[state.dtype], groups, tokens, features, history),
            *(threads, scratch, mixing.PLAIN_STEPS, mixing.PATIENCE, mixing.FALLBACK_STEPS),
            *(mixing.FALLBACK_SHARE, mixing.RIDGE, mixing.SETBACK, mixing.STALLED_TURN),
            step * mixing.SHORTEST_STEP,
            self._history.data_ptr(),
            *(record.ctypes.data for record in self._records),
        )

    def propose(self) -> Tensor:
        progress = self._progress
        given = (progress.state, progress.force, progress.best_state)
        matrices = [*(resolved(each).contiguous() for each in given), dense_like(progress.state)]
        verdicts = (progress.size, progress.best_size, progress.at_best)
        changing = _CHANGING.pack(
            self._slot,
            *[matrix.data_ptr() for matrix in matrices],
            *[each.ctypes.data for each in (*verdicts, progress.moving, progress.dead)],
        )
        self._library.functions.tapeless_anderson(self._library.level, self._lasting + changing)
        self._slot = (self._slot + 1) % self._length
        return matrices[-1]
