"""The cases for a kernel's grouped matmul over experts."""

from functools import partial

import torch
from torch import Tensor

from qbackend.conformance.case import NotRunError, require, same_bits
from qbackend.conformance.subject import Shape, Subject, guarded
from qbackend.core.kernel import Kernel, Stack
from qbackend.nn.functional import multiply_groups

SHAPES = ((80, 256), (33, 330))
NUM_EXPERTS = 6
CAPACITIES = (8, 16, 32, 96)  # a kernel that stores whole tiles overwrites the next group at these


class Experts:
    """Random experts of one shape, both one by one and stacked."""

    def __init__(self, subject: Subject, shape: Shape, count: int = NUM_EXPERTS) -> None:
        if not subject.kernel.takes_experts:
            raise NotRunError("the kernel takes no experts")
        self.layers = subject.layers([shape] * count)
        packed = {}
        for name in self.layers[0].packed:
            tensors = [layer.packed[name] for layer in self.layers]
            if len({tensor.shape for tensor in tensors}) > 1:
                raise NotRunError("the kernel's tensors differ in shape from weight to weight")
            packed[name] = torch.stack(tensors)
        self.stack = Stack(subject.kernel, packed, self.layers[0].weight.spec)

    def inputs(self, sizes: list[int], shuffled: bool = False) -> tuple[Tensor, Tensor]:
        """Random tokens, `sizes[i]` of them for expert `i`, and each token's expert."""
        x = self.layers[0].inputs(sum(sizes))
        groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        if shuffled:
            groups = groups[torch.randperm(len(groups))]
        return x, groups.to(x.device)

    def verify(self, x: Tensor, groups: Tensor, result: Tensor | None = None) -> None:
        """Fail unless each token's result is its own expert's. Without a result, run the kernel to get one."""
        if result is None:
            result = guarded(lambda: multiply_groups(self.stack, x, groups), len(x))
        require(result.shape == (len(x), self.stack.spec.rows), f"the result has the shape {list(result.shape)}")
        for group in groups.unique().tolist():
            self.layers[group].verify(x[groups == group], result=result[groups == group])


def group_sizes(subject: Subject) -> None:
    """Groups that are empty, uneven and around every tile's edge, in order and shuffled."""
    edges = subject.kernel.row_thresholds(subject.specs(SHAPES[:1])[0])
    uneven = [[0] * NUM_EXPERTS, [0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 2, 1], [0, 0, 0, 0, 0, 41]]
    around_edges = [[edge + 1, 0, edge, edge - 1, 1, 2 * edge] for edge in edges]
    for shape in SHAPES:
        if shape != SHAPES[0] and isinstance(subject.form(shape), str):
            continue
        experts = Experts(subject, shape)
        for sizes in uneven + around_edges:
            for shuffled in (False, True):
                x, groups = experts.inputs(sizes, shuffled)
                experts.verify(x, groups)


def group_capacities(subject: Subject) -> None:
    """Equal groups that fill a tile, or half of one."""
    experts = Experts(subject, SHAPES[0])
    for capacity in CAPACITIES:
        for size in (capacity, capacity // 2):
            x, groups = experts.inputs([size] * NUM_EXPERTS)
            experts.verify(x, groups)
            result = multiply_groups(experts.stack, x, groups)
            require(same_bits(result, multiply_groups(experts.stack, x, groups)), "the bits do not repeat")


def group_replay(subject: Subject) -> None:
    """A kernel's own grouped matmul leaves the group sizes on the device, so one graph can replay any of them."""
    if type(subject.kernel).multiply_groups is Kernel.multiply_groups:
        raise NotRunError("the kernel has only the portable form")
    experts = Experts(subject, SHAPES[0])
    captured_and_replayed_sizes = [
        ([1, 1, 0, 0, 0, 1], [0, 0, 0, 3, 0, 0]),
        ([40] * NUM_EXPERTS, [0, 200, 1, 0, 39, 0]),
    ]
    for captured_sizes, replayed_sizes in captured_and_replayed_sizes:
        x, groups = experts.inputs(captured_sizes)
        with subject.backend.guard(subject.device):
            replay = subject.backend.capture(subject.device, partial(multiply_groups, experts.stack, x, groups))
            _, new_groups = experts.inputs(replayed_sizes, shuffled=True)
            groups.copy_(new_groups)
            experts.verify(x, groups, replay())


CHECKS = (group_sizes, group_capacities, group_replay)
