"""The forward hooks that make one rank's shard of a layer act as the whole layer."""

from torch import Tensor, nn

from qbackend.core.collectives import Collective
from qbackend.errors import OptionError
from qbackend.nn.step_hooks import StepHooks, hooks_of


class ShardHooks(StepHooks):
    def __init__(self, collective: Collective) -> None:
        self.collective = collective

    def add_to(self, module: nn.Module) -> None:
        if self.collective.kind == "split_and_sum":
            module.register_forward_pre_hook(self.split_input)
        module.register_forward_hook(self.join_outputs)

    def split_input(self, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return self.collective.ranks.local_chunk(args[0], -1)

    def join_outputs(self, _: nn.Module, args: tuple, output: Tensor) -> Tensor:
        if output.requires_grad:
            raise OptionError("A tensor-parallel model is for inference: gradients do not pass between its ranks.")
        ranks = self.collective.ranks
        return ranks.all_gather(output) if self.collective.kind == "gather" else ranks.all_reduce(output)


def collective_of(module: nn.Module) -> Collective | None:
    """What the module's hooks do, if it is a shard whose output the ranks join."""
    return next((hooks.collective for hooks in hooks_of(module, ShardHooks)), None)
