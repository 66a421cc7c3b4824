"""Finds each of a model's weights in a GGUF file, which names, joins and orders them in its own way."""

import re
from dataclasses import replace

import gguf
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from qbackend.checkpoints.gguf.architectures import ARCHITECTURES
from qbackend.checkpoints.gguf.blocks import BLOCK_TYPES
from qbackend.checkpoints.gguf.file import DENSE_TYPES, GGUFFile, StoredTensor
from qbackend.checkpoints.gguf.rope import FACTORS
from qbackend.checkpoints.gguf.weights import Weight
from qbackend.errors import CheckpointError
from qbackend.nn.expert_layout import ROLES, projections

Shape = tuple[int, ...]

BLOCK_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<kind>\w+)(\.weight|\.bias)?")
# transformers 4 has a linear layer for each expert.
SINGLE_EXPERT = re.compile(r"(?P<block>.*)\.\w+\.experts\.(?P<expert>\d+)\.(?P<layer>\w+)\.weight")
# The tensors that a converter may store as one, one below the other.
JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Gated DeltaNet's tensors whose last rows belong to its value heads: one for each feature, or one for each head.
BY_VALUE_FEATURE = ("attn_qkv", "attn_gate", "ssm_conv1d")
BY_VALUE_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def find_weights(file: GGUFFile, architecture: str, model: PreTrainedModel) -> dict[str, Weight]:
    """Every weight by the name of its parameter, or of its projection for stacked experts. Tied ones appear once.

    Raises unless the file holds exactly these, apart from multi-token-prediction layers.
    """
    stored_names, shapes = _stored_names_and_shapes(architecture, model)
    tensors = _split_joined(file.tensors, shapes)
    _check_tensors(file, tensors, shapes, architecture, model.config.num_hidden_layers)
    weights = {}
    for name, stored_name in stored_names.items():
        stored = tensors[stored_name]
        if single := SINGLE_EXPERT.fullmatch(name):
            weights[name] = Weight(stored.with_data(stored.data[int(single["expert"])]), shapes[stored_name][1:])
        else:
            weights[name] = _undo_conversion(
                Weight(stored, shapes[stored_name]), stored_name, architecture, model.config
            )
    return weights


def _stored_names_and_shapes(architecture: str, model: PreTrainedModel) -> tuple[dict[str, str], dict[str, Shape]]:
    """What the file calls each weight, and the shape that the model implies for each of those names."""
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    stored_names = {}
    shapes: dict[str, Shape] = {}

    def add(name: str, key: str, shape: Shape) -> None:
        stored_name = name_map.get_name(key, try_suffixes=(".weight", ".bias"))
        if stored_name is None:
            raise CheckpointError(f"{model.name_or_path} cannot hold {name!r}, which has no name in GGUF.")
        stored_names[name] = stored_name
        shapes[stored_name] = shape

    stacks = projections(model)
    for name, stack in stacks.items():
        add(name, f"{stack.module_name}.{stack.role}_proj.weight", stack.shape)
    stacked = {stack.parameter_name for stack in stacks.values()}
    for name, parameter in model.named_parameters():
        if single := SINGLE_EXPERT.fullmatch(name):  # the last expert comes last, and so gives their number
            key = f"{single['block']}.mlp.experts.{ROLES[single['layer']]}_proj.weight"
            add(name, key, (int(single["expert"]) + 1, *parameter.shape))
        elif name not in stacked:
            add(name, name.replace(".dt_bias", ".dt_proj.bias"), tuple(parameter.shape))
    return stored_names, shapes


def _split_joined(stored: dict[str, StoredTensor], shapes: dict[str, Shape]) -> dict[str, StoredTensor]:
    """The file's tensors, with its parts in place of each that joins several of the model's."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        kind = _kind(name)
        parts = [name.replace(kind, part) for part in JOINED.get(kind, ())]
        if not parts or not all(part in shapes and part not in stored for part in parts):
            continue
        joined_shape = list(shapes[parts[0]])
        axis = 1 if len(joined_shape) == 3 else 0
        sizes = [shapes[part][axis] for part in parts]
        joined_shape[axis] = sum(sizes)
        _require_readable(tensor)
        if list(tensor.shape) != joined_shape:
            raise _wrong_shape(tensor, tuple(joined_shape))
        del tensors[name]
        tensors |= zip(parts, map(tensor.with_data, tensor.data.split(sizes, dim=axis)), strict=True)
    return tensors


def _check_tensors(
    file: GGUFFile, tensors: dict[str, StoredTensor], shapes: dict[str, Shape], architecture: str, num_layers: int
) -> None:
    prediction_layers = range(num_layers, file.metadata.require(f"{architecture}.block_count", int))
    for name, tensor in tensors.items():
        block = BLOCK_TENSOR.match(name)
        if name == FACTORS or (block and int(block["layer"]) in prediction_layers):
            continue
        if name not in shapes:
            raise tensor.fault("has no place in the model that the settings describe")
        _require_readable(tensor)
        if tensor.shape not in (shapes[name], tuple(size for size in shapes[name] if size != 1)):
            raise _wrong_shape(tensor, shapes[name])
    for name in shapes.keys() - tensors.keys():
        file.require(name)


def _require_readable(tensor: StoredTensor) -> None:
    if tensor.type not in DENSE_TYPES and tensor.type not in BLOCK_TYPES:
        readable = ", ".join([*BLOCK_TYPES, *DENSE_TYPES])
        raise tensor.fault(f"has the type {tensor.type}, which cannot be read. These can: {readable}")
    if tensor.type in BLOCK_TYPES and len(tensor.shape) == 1:
        raise tensor.fault(f"is a vector, and cannot have the type {tensor.type}")


def _wrong_shape(tensor: StoredTensor, expected: Shape) -> CheckpointError:
    return tensor.fault(f"has shape {list(tensor.shape)}, and the settings imply {list(expected)}")


def _kind(stored_name: str) -> str:
    """A tensor's name without its block and its suffix, such as `attn_q`."""
    block = BLOCK_TENSOR.fullmatch(stored_name)
    return block["kind"] if block else stored_name.removesuffix(".weight")


def _undo_conversion(weight: Weight, stored_name: str, architecture: str, config: PretrainedConfig) -> Weight:
    kind = _kind(stored_name)
    traits = ARCHITECTURES[architecture]
    if traits.shifts_norms and kind.endswith("_norm") and kind != "ssm_norm":
        return replace(weight, restore=lambda shifted: shifted - 1)
    if traits.interleaves_heads and kind in ("attn_q", "attn_k"):
        pairs = torch.arange(weight.shape[0], device="cpu").view(-1, config.head_dim // 2, 2)
        return replace(weight, rows=pairs.transpose(1, 2).flatten())
    if kind == "ssm_a":
        weight = replace(weight, restore=lambda decay: decay.neg().log())
    if kind in (*BY_VALUE_FEATURE, *BY_VALUE_HEAD, "ssm_out"):
        return _regroup_value_heads(weight, kind, config)
    return weight


def _regroup_value_heads(weight: Weight, kind: str, config: PretrainedConfig) -> Weight:
    """The model has the value heads of each key head together. The file has the first of each, then the second."""
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    if key_heads in (1, value_heads):
        return weight
    head_size = 1 if kind in BY_VALUE_HEAD else config.linear_value_head_dim
    stored = torch.arange(value_heads * head_size, device="cpu").view(-1, key_heads, head_size)
    positions: Tensor = stored.transpose(0, 1).flatten()
    if kind == "ssm_out":  # its blocks may span several heads, so its input is reordered instead
        return replace(weight, order=positions.argsort())
    start = weight.shape[0] - len(positions)
    return replace(weight, rows=torch.cat([torch.arange(start, device="cpu"), start + positions]))
