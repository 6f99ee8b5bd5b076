"""Running a step on fake samples: once at each size of tile, and then on the whole batch."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tapeless import dry_run, torch_private
from tapeless.errors import is_out_of_memory
from tapeless.replay.custom_nodes import custom_nodes
from tapeless.replay.settings import Settings
from tapeless.replay.step import Step
from tapeless.replay.tiling import backward, flash, traces
from tapeless.replay.tiling.cutting import Inputs, Tiling
from tapeless.replay.tiling.fakes import Fakes
from tapeless.replay.tiling.operators import Operators
from tapeless.replay.tiling.places import Blend, Place
from tapeless.replay.tiling.program import Listing, Program
from tapeless.replay.tiling.refusal import Divergence, Failure, Refusal
from tapeless.replay.tiling.samples import Samples, storage_of
from tapeless.trees import leaves, tensors_in
from tapeless.undoing import Undos, undoing

Shared = tuple[bool, ...] | None
"""``Tiling.shared``, or None if tiles would only turn views into copies."""


class Trial:
    def __init__(self, step: Step, state: Sequence[Tensor], tiling: Tiling) -> None:
        self._step, self._state, self._tiling = step, state, tiling
        self._fakes = Fakes(state[0].device)
        self.has_read_values = False
        """Of shared tensors, so the outcome holds for this call alone."""

    def run(self) -> Shared:
        with _isolated(self._fakes.device):
            try:
                return self._compare()
            except Divergence:
                # The first run may have filled a cache, whose calls the later ones then lack.
                return self._compare()

    def _compare(self) -> Shared:
        tiles = [Listing(size, []) for size in sorted(set(self._tiling.sizes))]
        whole = Listing(self._tiling.batch, [])
        try:
            for tile in tiles:
                self._run(tile, [])
        except Failure:
            # The rules may find a better reason in the calls before the one that failed.
            with suppress(Divergence, Failure):
                self._run(whole, [tile])
            raise
        return self._run(whole, tiles)

    def _run(self, listing: Listing, tiles: list[Listing]) -> Shared:
        size = listing.size
        operators = Operators(self._fakes, Samples(size), applies_rules=bool(tiles))
        shared: Shared = None
        try:
            shared = undoing(self._follow, Program(operators, listing.lines, tiles), size)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if operators.refusal is None:
                operators.refusal = error if isinstance(error, Refusal) else Failure(error)
            # Their frames hold the fake tensors.
            operators.refusal.__traceback__ = operators.refusal.__context__ = None
        self.has_read_values |= operators.has_read_values
        try:
            traces.take_back(self._step.name, operators.lent)
            if operators.refusal is not None:
                raise operators.refusal
        finally:
            # A cycle through the traceback would keep the callers' tensors alive.
            operators.refusal = None
        return shared

    def _follow(self, undos: Undos, program: Program, size: int) -> Shared:
        is_whole = size == self._tiling.batch
        state, kwargs = inputs = self._stand_ins(program, size)
        first_node = torch_private.next_node_number()
        require_unchanged = traces.watch(undos, self._step, inputs)
        with program.running():
            output = self._step.with_arguments(kwargs)(*state)
        values = leaves(output)
        if not all(isinstance(each, Tensor | None) for each in values):
            raise Refusal("returns something other than tensors")
        program.hand_back("its result", values)
        outputs = tensors_in(values)
        shared = None
        if is_whole and not {*map(storage_of, outputs)} <= {*map(storage_of, state)}:
            shared = tuple(self._is_shared(program.operators.samples, each) for each in outputs)
        # A custom function's outputs join the graph after its last call.
        for each in (*program.results, *outputs):
            program.note_edge(each)
        for node in custom_nodes(outputs, first_node):
            try:
                backward.follow(node, program, is_whole=is_whole)
            except Refusal as refusal:
                refusal.args = (f"{refusal}, in backward",)
                raise
        program.finish()
        require_unchanged(output)
        return shared

    def _stand_ins(self, program: Program, size: int) -> Inputs:
        axis, made = self._tiling.axis, dict[int, Tensor]()

        def stand_in(real: Tensor) -> Tensor:
            if real.layout != torch.strided or real.is_nested:
                raise Refusal("takes a sparse or nested tensor, which cannot be cut")
            if id(real) not in made:
                with torch_private.no_dispatch_modes():
                    fake = self._fakes.like(real).narrow(axis, 0, size).detach()
                place = Place(axis, 1) if size == self._tiling.batch else Blend.UNKNOWN
                made[id(real)] = program.operators.stand_in(fake, place, is_writable=False)
                program.name(fake.requires_grad_(real.requires_grad), ("input", len(made)))
            return made[id(real)]

        return self._tiling.replace((self._state, self._step.kwargs), stand_in)

    def _is_shared(self, samples: Samples, output: Tensor) -> bool:
        if (place := samples.place(output)) is None:
            return True
        axis = self._tiling.axis
        if place != Place(axis, 1) or output.shape[axis] != self._tiling.batch:
            raise Refusal(f"returns a tensor whose dimension {axis} is not the batch")
        return False


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Outer dispatch modes stay, to run the operators on shared tensors in their own way."""
    with ExitStack() as stack:
        modes = torch_private.function_modes()
        # A prediction's function mode would swap our fake tensors for its own.
        for mode in reversed(modes):
            if not isinstance(mode, torch_private.DefaultDeviceMode):
                stack.enter_context(torch_private.without_top_function_mode())
        stack.enter_context(dry_run.active(False))
        stack.enter_context(flash.without_unpadding())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(Settings.for_steps(device).applied())
        # An enclosing stack must not take these tensors for its own.
        stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        # They would be about shapes that no real call has. After `catch_warnings`, all those that
        # the program has already given would come again.
        filters: Any = warnings.filters
        filters.insert(0, silence := ("ignore", None, Warning, None, 0))
        stack.callback(lambda: silence in filters and filters.remove(silence))
        logger = torch_private.fake_tensor_logger()
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        yield
