"""The simulated card's two ways to run a whole graph: `hpu_backend` in eager mode, and HPU graphs in lazy mode."""

import torch
from gaudi_operations import require
from host_device import aten, tensors_in
from torch._dynamo.backends.common import aot_autograd

# The bridge knows an operator by its bare name, and has these kernels of its own.
CLAIMED_NAMES = ("linear", "linear_backward", "matmul_bwd")
ALWAYS_EAGER = ("addcmul", "bincount", "nonzero", "_unique2")
PRODUCTS = (aten.mm.default, aten.bmm.default)


class HpuGraph:
    """It runs the Python function once. A replay repeats the operations, on the very tensors that they had then."""

    def __init__(self, card, function):
        self.card = card
        self.function = function
        self.operations = None

    def __call__(self):
        if self.operations is None:
            self.capture()
        else:
            self.replay()
        return self.output

    def capture(self):
        require(self.card.capturing is None, "captures cannot be nested")
        self.card.capturing = operations = []
        try:
            self.output = self.function()
        finally:
            self.card.capturing = None
        self.operations = operations
        self.card.graphs += 1

    @torch.inference_mode()
    def replay(self):
        self.card.replays += 1
        for operation, first_result in self.operations:
            for kept, new in zip(tensors_in(first_result), tensors_in(operation()), strict=True):
                if kept is not new:
                    kept.copy_(new)


def runs_eagerly(node):
    """Whether the bridge leaves an operation out of the compiled graph, and so cuts that in two."""
    name = node.target.overloadpacket.__name__
    if node.target.namespace not in ("aten", "hpu", "prims"):
        require(name not in CLAIMED_NAMES, f"{node.target} was taken for the bridge's own {name}, and has no kernel")
        return True
    if name in ("index", "index_put"):
        return any(index is None for index in node.args[1])
    if name == "permute":
        return node.meta["val"].dtype == torch.int64
    return name in ALWAYS_EAGER


def summed_backwards(product):
    """A graph compiler may sum in any order, so a compiled graph's bits are not those of its operations."""
    return lambda left, right: product(left.flip(-1), right.flip(-2))


def compile_graph(card, graph, example_inputs, options=None):
    """Like the bridge's backend, it gets the graph through AOTAutograd, which rewrites changes made in place."""
    require(not card.lazy, "torch.compile needs eager mode")

    def lower(module, _):
        nodes = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        card.graphs += 1
        card.compiled_operations.update(str(node.target) for node in nodes if not runs_eagerly(node))
        card.eager_fallbacks.update(str(node.target) for node in nodes if runs_eagerly(node))
        for node in nodes:
            if node.target in PRODUCTS:
                node.target = summed_backwards(node.target)
        module.recompile()

        def run(arguments):
            card.replays += 1
            card.is_in_compiled_graph = True
            try:
                return module(*arguments)
            finally:
                card.is_in_compiled_graph = False

        run._boxed_call = True
        return run

    keeps_mutations = (options or {}).get("keep_input_mutations", False)
    return aot_autograd(fw_compiler=lower, keep_inference_input_mutations=keeps_mutations)(graph, example_inputs)
