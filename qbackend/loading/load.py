"""`load` and `plan`, the two entry points. `pipeline` has the steps that they run."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn
from transformers import PreTrainedModel

from qbackend.calibration.data import CalibrationData
from qbackend.checkpoints.source import ModuleSource, Source
from qbackend.core.devices import DeviceRequest
from qbackend.loading import pipeline
from qbackend.loading.options import Check, MemoryLimits, Preset, Quant, gather_options
from qbackend.loading.report import Plan
from qbackend.nn.tree import undo_point
from qbackend.parallel.ranks import Ranks

AnyModule = TypeVar("AnyModule", bound=nn.Module)


# Editors show the overloads and `help()` shows the function, so each lists every option. A test keeps them alike.
@overload
def load(
    model: str | os.PathLike[str] | Source,
    quant: Quant | None = None,
    device: DeviceRequest | int | None = None,
    *,
    preset: Preset | None = None,
    fallback: Literal["cpu"] | None = None,
    dtype: str | torch.dtype | None = None,
    check: Check | None = None,
    calibration: CalibrationData | Literal[False] | None = None,
    skip: str | Sequence[str] | None = None,
    quantize_head: bool | None = None,
    max_memory: MemoryLimits | None = None,
    context: int | None = None,
    kv_cache: Literal["auto", "fp8"] | None = None,
    batch_invariant: bool | None = None,
    speculate: bool | None = None,
    parallel: Literal["tensor"] | None = None,
    **kwargs: Any,
) -> PreTrainedModel: ...


@overload
def load(
    model: AnyModule,
    quant: Quant | None = None,
    device: DeviceRequest | int | None = None,
    *,
    preset: Preset | None = None,
    fallback: Literal["cpu"] | None = None,
    dtype: str | torch.dtype | None = None,
    check: Check | None = None,
    calibration: CalibrationData | Literal[False] | None = None,
    skip: str | Sequence[str] | None = None,
    quantize_head: bool | None = None,
    max_memory: MemoryLimits | None = None,
    context: int | None = None,
    kv_cache: Literal["auto", "fp8"] | None = None,
    batch_invariant: bool | None = None,
    speculate: bool | None = None,
    parallel: Literal["tensor"] | None = None,
    **kwargs: Any,
) -> AnyModule: ...


def load(
    model: str | os.PathLike[str] | nn.Module | Source,
    quant: Quant | None = None,
    device: DeviceRequest | int | None = None,
    *,
    preset: Preset | None = None,
    fallback: Literal["cpu"] | None = None,
    dtype: str | torch.dtype | None = None,
    check: Check | None = None,
    calibration: CalibrationData | Literal[False] | None = None,
    skip: str | Sequence[str] | None = None,
    quantize_head: bool | None = None,
    max_memory: MemoryLimits | None = None,
    context: int | None = None,
    kv_cache: Literal["auto", "fp8"] | None = None,
    batch_invariant: bool | None = None,
    speculate: bool | None = None,
    parallel: Literal["tensor"] | None = None,
    **kwargs: Any,
) -> nn.Module:
    """Load a model, quantize it, put it on its devices, and check it against the CPU reference.

    An option left as None takes the preset's value, or else its default.

    Args:
        model: A hub id, a folder, a GGUF file, or a module.
            A module is converted in place, and left as it was if the load fails.
        quant: "nf4", "int8-gptq" (or "int8"), "fp8", a plugin's name, or a quantizer such as `NF4()`.
            By default the model keeps the format that it was saved in.
        device: "cuda", "cuda:1", "hpu", "cpu", a `torch.device`, or a list of them to split the model over.
            An integer is an accelerator's index, and -1 the CPU.
            The default, "auto", takes the best backend that works.
        preset: "smallest", "accurate", "fastest", "qlora", "vllm", or the path of a YAML file of these options.
        fallback: "cpu" runs on the CPU, with a warning, if `device` is missing. By default that is an error.
        dtype: The compute dtype: "bfloat16", "float16", "float32" or a `torch.dtype`.
            The default, "auto", is the model's own if the device is fast in it.
        check: True, the default, checks a sample of each layer's outputs and some whole blocks.
            "full" checks all of them, and False checks nothing.
        calibration: Texts, token batches, a text or JSONL file, "auto" for data that needs no download, or False to
            round to nearest. The default is "auto" for a quantizer that needs data, and False for the others.
        skip: Shell-style patterns of layers to leave dense, such as "o_proj", "layers.0" or "mlp.*_proj".
        quantize_head: Whether to hold the output head in 8 bits. By default it stays dense.
        max_memory: A budget for each device, such as `{"cuda:0": "20GiB"}`. The default is its free memory.
        context: The tokens of KV cache to plan for, over the whole batch.
            The default is 2048, or the model's maximum if that is less.
        kv_cache: "fp8" holds keys and values in 8 bits, which costs some accuracy. "auto" is the compute dtype.
        batch_invariant: Whether to require that a sequence gives the same bits at any batch size. Off by default.
        speculate: False turns off speculative decoding, which changes the speed and never the tokens.
        parallel: "tensor" gives each process of a torchrun job one shard of every block. Off by default.
        **kwargs: For transformers: `revision`, `token`, `cache_dir`, `subfolder`, `variant`, `gguf_file`,
            `attn_implementation`, `trust_remote_code`, `use_safetensors`, `config`, or a field of the config.
            `device_map` and `torch_dtype` stand for `device` and `dtype`. `low_cpu_mem_usage` changes nothing.

    Returns:
        An instance of the checkpoint's own transformers class, or the module that was given, in evaluation mode.
        `qbackend.report(model)` says what was chosen and measured.

    Raises:
        OptionError: An argument is unknown or impossible.
        BackendUnavailableError: The device is missing or busy.
        CheckpointError: The model cannot be found or read.
        PlacementError: The model does not fit.
        ConsistencyError: The model fails the check.
    """
    options = gather_options(locals())
    ranks = Ranks() if options.parallel else None
    with ExitStack() as on_failure:
        with ranks.fail_together() if ranks else nullcontext():
            source, placement = pipeline.open_and_place(model, options)
            pipeline.refuse_impossible_invariance(source, options)
            data = pipeline.calibration_input(options, source, placement)
            if isinstance(source, ModuleSource):
                on_failure.callback(undo_point(source.module))
            with pipeline.building(source, placement):
                loaded = pipeline.build_model(source, placement, data, options, ranks)
        on_failure.pop_all()
    return loaded


def plan(
    model: str | os.PathLike[str] | nn.Module | Source,
    quant: Quant | None = None,
    device: DeviceRequest | int | None = None,
    *,
    preset: Preset | None = None,
    fallback: Literal["cpu"] | None = None,
    dtype: str | torch.dtype | None = None,
    check: Check | None = None,
    calibration: CalibrationData | Literal[False] | None = None,
    skip: str | Sequence[str] | None = None,
    quantize_head: bool | None = None,
    max_memory: MemoryLimits | None = None,
    context: int | None = None,
    kv_cache: Literal["auto", "fp8"] | None = None,
    batch_invariant: bool | None = None,
    speculate: bool | None = None,
    parallel: Literal["tensor"] | None = None,
    **kwargs: Any,
) -> Plan:
    """Say what `load` would put where, and how much memory that would take, without reading any weight.

    The arguments are those of `load`, whose docstring describes each. None takes the preset's value or the default.

    Returns:
        A plan, which prints as a table and has `to_dict()`.

    Raises:
        PlacementError: The model does not fit. The message lists what would.
    """
    options = gather_options(locals())
    source, placement = pipeline.open_and_place(model, options)
    return Plan(source.name, placement, source.notes)
