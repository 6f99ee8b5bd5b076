"""Where a run's weights live: on which device, and whole in each process or in shards."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tapeless.backends.environment import device_failure
from tapeless.errors import CommandError
from tapeless.measure.units import format_bytes
from tapeless.training.settings import VOCABULARY, Settings
from tapeless.training.team import Team


class Placement:
    def __init__(self, settings: Settings, team: Team, *, shard: bool) -> None:
        self.team, self.is_sharded = team, shard
        with team.agreeing():
            _refuse_if_indivisible(settings, team, shard)
            self.device = _usable_device(settings.device, team)
            _refuse_if_too_large(settings, team, shard)
        if team.is_launched:
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device)
            self._group = dist.new_group(backend=dist.get_default_backend_for_device(self.device))

    def place(self, model: nn.Module, units: Sequence[nn.Module]) -> None:
        """Of a sharded model, one of the ``units`` at a time is whole on the device."""
        if not self.is_sharded:
            model.to(self.device)
            return
        from torch.distributed.fsdp import fully_shard

        # It warns of every Linear's output, in case that is then written in place. None is.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        for unit in (*units, model):
            fully_shard(unit, mesh=self._mesh)

    def averaging(self, model: nn.Module) -> nn.Module:
        """What to call so that a placed model's gradients are the mean over the processes."""
        if self.is_sharded or not self.team.is_launched:
            return model
        return nn.parallel.DistributedDataParallel(
            model, process_group=self._group, gradient_as_bucket_view=True
        )

    def whole(self, tensor: Tensor) -> Tensor:
        """Every process must ask. The leader gets it on the CPU, and the others keep their part."""
        gathered = self.gathered(tensor)
        return gathered.cpu() if self.team.leads else tensor

    def gathered(self, tensor: Tensor) -> Tensor:
        """Every process must ask, and gets it whole."""
        whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return whole

    def own_part(self, whole: Tensor) -> Tensor:
        """Of a weight, or of a tensor shaped like one, which every process has."""
        if not self.is_sharded:
            return whole
        from torch.distributed.tensor import Shard, distribute_tensor

        return distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None)

    @functools.cached_property
    def _mesh(self) -> Any:
        return dist.device_mesh.DeviceMesh.from_group(self._group, self.device.type)


def _refuse_if_indivisible(settings: Settings, team: Team, shard: bool) -> None:
    if shard and not team.is_launched:
        raise CommandError(
            "--shard divides the weights among processes. Start them with torchrun "
            "--nproc-per-node 2 -m tapeless train, or drop it."
        )
    if settings.batch < team.size:
        raise CommandError(
            f"--batch ({settings.batch}) is divided among the processes, so it cannot be less "
            f"than their number ({team.size}). Start fewer, or a run with a larger batch."
        )


def _usable_device(name: str, team: Team) -> torch.device:
    # Trying plain "cuda" would leave every process's context on the first GPU.
    own = _own_device(name, team) if team.is_launched else name
    if (reason := device_failure(own)) is not None:
        raise CommandError(f"Cannot use --device {name} ({reason}). Try --device cpu.")
    return torch.device(own)


def _own_device(name: str, team: Team) -> torch.device | str:
    """The name itself if there is nothing to choose, as for one that cannot be used at all."""
    try:
        device = torch.device(name)
    except RuntimeError:
        return name
    if device.type == "cpu" or not torch.accelerator.device_count():
        return name
    if dist.Backend.default_device_backend_map.get(device.type, "gloo") == "gloo":
        raise CommandError(
            f"Processes cannot share gradients on {device.type} devices. Run without torchrun."
        )
    if device.index is not None and team.local_size > 1:
        raise CommandError(
            f"Each process needs a device of its own. Pass --device {device.type}, with no index."
        )
    if (count := torch.accelerator.device_count()) < team.local_size:
        raise CommandError(
            f"Each of {team.local_size} processes needs a device of its own, and this machine has "
            f"{count}. Lower --nproc-per-node."
        )
    return torch.device(device.type, device.index or team.local_rank)


def _refuse_if_too_large(settings: Settings, team: Team, shard: bool) -> None:
    """The system would kill the process rather than refuse the memory."""
    width, local_share = settings.width, team.local_size / team.size
    weights = 12 * settings.depth * width**2 + (2 * VOCABULARY + settings.context) * width
    # Each process builds the whole model on the CPU.
    numbers = weights * team.local_size
    if torch.device(settings.device).type == "cpu":
        # Weights, gradients and two moments; and the least that activations and logits take.
        state = 4 * weights * (local_share if shard else team.local_size)
        streams = {"reversible": 10, "equilibrium": 40, "ordinary": 16 * settings.depth}
        tokens = settings.batch * settings.context * local_share
        activations = tokens * (streams[settings.model] * width + 2 * VOCABULARY)
        numbers = max(numbers, int(state + activations))
    if 4 * numbers > (total := psutil.virtual_memory().total):
        raise CommandError(
            f"This run needs over {format_bytes(4 * numbers)} of memory, and the machine has "
            f"{format_bytes(total)}. Lower {settings.memory_flags}."
        )
