"""A checkpoint's tensors and quantized weights, by their keys in its files."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.checkpoints.files import Files
from qbackend.checkpoints.key_mapping import KeyNames
from qbackend.checkpoints.quantized import StoredLayer
from qbackend.core.format import tensor_fault
from qbackend.errors import CheckpointError
from qbackend.nn.tree import linear_layers
from qbackend.utils import compat

NO_PLACE = "has no place in the model that the config describes"


def leaf_name(name: str) -> str:
    """The last part of a dotted name."""
    return name.rpartition(".")[2]


def module_leaf_name(key: str) -> str:
    """The last part of the name of a tensor's module: `q_proj` for `layers.0.q_proj.weight`."""
    return key.split(".")[-2]


class Contents:
    """What a checkpoint holds. A quantized layer counts as one weight, under the key that a dense one would have."""

    def __init__(
        self,
        files: Files,
        skeleton: nn.Module,
        names: KeyNames,
        tensors: dict[str, Tensor],
        quantized_layers: dict[str, StoredLayer],
    ) -> None:
        self.files = files
        self.names = names
        self.dense = tensors
        self.quantized = {f"{name}.weight": weight for name, weight in quantized_layers.items()}
        # GPT-2's Conv1D holds its weight as [in_features, out_features].
        self._transposed_layers = {
            leaf_name(name) for name, layer in linear_layers(skeleton).items() if isinstance(layer, Conv1D)
        }

    def all_keys(self) -> set[str]:
        """The keys of both the dense tensors and the quantized weights."""
        return self.dense.keys() | self.quantized.keys()

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape of a tensor, or of the dense parameter that a quantized weight stands for."""
        if key not in self.quantized:
            return tuple(self.dense[key].shape)
        spec = self.quantized[key].spec
        if module_leaf_name(key) in self._transposed_layers:
            return spec.columns, spec.rows
        return spec.rows, spec.columns

    def dequantize(self, key: str) -> None:
        """Replace a quantized weight with a dense one."""
        weight = self.quantized.pop(key).read().decode()
        self.dense[key] = weight.T if module_leaf_name(key) in self._transposed_layers else weight

    def discard(self, key: str) -> None:
        """Forget a tensor or a quantized weight."""
        self.dense.pop(key, None)
        self.quantized.pop(key, None)

    def is_zero_bias(self, key: str) -> bool:
        """Whether a key is that of a bias which holds only zeros."""
        return key.endswith(".bias") and key in self.dense and not self.dense[key].any()

    def fault(self, key: str, problem: str) -> CheckpointError:
        """An error that names a tensor as its file does, and that file. `problem` is the rest of the sentence."""
        key = self._key_on_disk(key)
        return tensor_fault(key, self._file_of(key), problem)

    def wrong_shape(self, key: str, expected: tuple[int, ...]) -> CheckpointError:
        """The error for a tensor that does not fit its parameter."""
        return self.fault(key, f"does not have the shape {list(expected)} that the config implies")

    def _key_on_disk(self, key: str) -> str:
        """Undo the renaming of a key that transformers reported."""
        if key in self.files.origins:
            return key
        module_name, _, leaf = key.rpartition(".")
        for disk_key in self.files.origins:
            disk_module, _, disk_leaf = disk_key.rpartition(".")
            if disk_module and disk_leaf == leaf and self.names.in_memory(disk_module) == module_name:
                return disk_key
        return key

    def _file_of(self, key: str) -> str:
        if key in self.files.origins:
            return self.files.origins[key]
        # A quantized or missing weight has no tensor of that name, so go by the layer's other tensors.
        layer_prefix = key.removesuffix("weight")
        for disk_key, filename in self.files.origins.items():
            if disk_key.startswith(layer_prefix):
                return filename
        return self.files.name

    def copied_placeholder(self, key: str) -> CheckpointError:
        """The error for a weight whose placeholder transformers copied, so that its layer cannot be found."""
        return self.fault(
            key,
            f"did not reach its layer, because transformers {compat.VERSION} builds this model in a way "
            "that qbackend does not know. Try an earlier release of transformers",
        )
