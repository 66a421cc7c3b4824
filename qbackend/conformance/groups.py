"""The cases for a kernel's grouped product over experts."""

import torch
from torch import Tensor

from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.kernels import Subject, guarded, same_bits
from qbackend.core.kernel import Kernel, Stack
from qbackend.nn.functional import multiply_groups

SHAPES = ((80, 256), (33, 330))
COUNT = 6
CAPACITIES = (8, 16, 32, 96)  # a kernel that stores whole tiles overwrites the next group at these


class Experts:
    """Weights that all differ, and their stack."""

    def __init__(self, subject: Subject, shape: tuple[int, int], count: int = COUNT) -> None:
        if subject.backend.work_device(subject.device) != subject.device:
            raise NotRunError("experts are not stacked on this device")
        self.layers = subject.layers([shape] * count)
        first = self.layers[0]
        if any(x.shape != first.packed[name].shape for layer in self.layers for name, x in layer.packed.items()):
            raise NotRunError("the kernel's tensors differ in shape from weight to weight")
        packed = {name: torch.stack([layer.packed[name] for layer in self.layers]) for name in first.packed}
        self.stack = Stack(subject.kernel, packed, first.weight.spec)

    def inputs(self, sizes: list[int], shuffled: bool = False) -> tuple[Tensor, Tensor]:
        groups, x = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)), self.layers[0].inputs(sum(sizes))
        return x, (groups[torch.randperm(len(groups))] if shuffled else groups).to(x.device)

    def verify(self, x: Tensor, groups: Tensor, result: Tensor | None = None) -> None:
        if result is None:
            result = guarded(lambda: multiply_groups(self.stack, x, groups), len(x))
        require(result.shape == (len(x), self.stack.spec.rows), f"the result has the shape {list(result.shape)}")
        for group in groups.unique().tolist():
            self.layers[group].verify(x[groups == group], result=result[groups == group])


def group_sizes(subject: Subject) -> None:
    """Empty, uneven and around every tile's edge, in order and shuffled."""
    edges = subject.kernel.row_thresholds(subject.spec_for(*SHAPES[0]))
    uneven = [[0] * COUNT, [0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 2, 1], [0, 0, 0, 0, 0, 41]]
    for shape in SHAPES:
        if shape != SHAPES[0] and subject.kernel.refusal(subject.spec_for(*shape), subject.device, subject.dtype):
            continue
        experts = Experts(subject, shape)
        for sizes in (*uneven, *([edge + 1, 0, edge, edge - 1, 1, 2 * edge] for edge in edges)):
            for shuffled in (False, True):
                experts.verify(*experts.inputs(sizes, shuffled))


def group_capacities(subject: Subject) -> None:
    experts = Experts(subject, SHAPES[0])
    for size in (capacity // share for capacity in CAPACITIES for share in (1, 2)):
        x, groups = experts.inputs([size] * COUNT)
        experts.verify(x, groups)
        require(same_bits(*(multiply_groups(experts.stack, x, groups) for _ in range(2))), "the bits do not repeat")


def group_replay(subject: Subject) -> None:
    """A tuned form leaves the sizes on the device, so one recording serves any of them."""
    if type(subject.kernel).multiply_groups is Kernel.multiply_groups:
        raise NotRunError("the kernel has only the portable form")
    experts = Experts(subject, SHAPES[0])
    for before, after in (([1, 1, 0, 0, 0, 1], [0, 0, 0, 3, 0, 0]), ([40] * COUNT, [0, 200, 1, 0, 39, 0])):
        x, groups = experts.inputs(before)

        def work(x: Tensor = x, groups: Tensor = groups) -> Tensor:
            return multiply_groups(experts.stack, x, groups)

        with subject.backend.guard(subject.device):
            replay = subject.backend.capture(subject.device, work)
            experts.verify(x, groups.copy_(experts.inputs(after, shuffled=True)[1]), replay())


CHECKS = (group_sizes, group_capacities, group_replay)
