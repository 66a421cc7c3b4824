"""The flags of every command that loads a model, and how they become arguments of `load`."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qbackend.errors import OptionError

if TYPE_CHECKING:
    from qbackend.checkpoints.source import Source

DEFAULT_QUANT = "nf4"
# The flags that say which files to open. The others are options of `load`.
SOURCE_FLAGS = ("adapter", "revision", "gguf_file", "token", "trust_remote_code")
# The flags that only matter to a model that goes on to generate.
GENERATION_FLAGS = ("speculate", "batch_invariant")


@dataclass(frozen=True)
class LoadFlags:
    """Each field is a flag, and has the name of the option that it sets. None leaves the preset's value."""

    quant: Annotated[
        str | None,
        Option(help="nf4, int8-gptq, fp8, a plugin's name, or none. [default: the checkpoint's, else nf4]"),
    ] = None
    device: Annotated[
        str | None, Option(help="auto (the default), cpu, cuda, cuda:1, hpu, or several with commas.")
    ] = None
    fallback: Annotated[str | None, Option(help="cpu runs on the CPU if the device is missing.")] = None
    dtype: Annotated[str | None, Option(help="auto (the default), bfloat16, float16 or float32.")] = None
    preset: Annotated[str | None, Option(help="smallest, accurate, fastest, qlora, vllm, or a YAML file.")] = None
    skip: Annotated[list[str] | None, Option(help="A pattern of layers to leave dense. May be repeated.")] = None
    quantize_head: Annotated[bool | None, Option(help="Hold the output head in 8 bits.")] = None
    calibration: Annotated[str | None, Option(help="A text, JSON, JSONL, CSV or Parquet file, or auto.")] = None
    column: Annotated[str | None, Option(help="The column or key that holds a data file's text.")] = None
    max_memory: Annotated[
        list[str] | None, Option(help="A device's budget, such as cuda:0=20GiB. May be repeated.")
    ] = None
    context: Annotated[int | None, Option(min=1, help="Tokens of KV cache to plan for.")] = None
    kv_cache: Annotated[str | None, Option(help="auto (the default, which is the compute dtype) or fp8.")] = None
    speculate: Annotated[bool | None, Option(help="Speculative decoding, which is on by default.")] = None
    batch_invariant: Annotated[bool | None, Option(help="Require the same bits at any batch size.")] = None
    adapter: Annotated[
        str | None, Option(help="A LoRA adapter's folder or hub id, or true or false for the model's own.")
    ] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    gguf_file: Annotated[str | None, Option(help="One of the model's GGUF files.")] = None
    token: Annotated[str | None, Option(help="For a private model. Other users can see it, so prefer HF_TOKEN.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")] = False


def open_model(model: str, flags: LoadFlags, *, allow_config: bool = False) -> tuple["Source", dict[str, Any]]:
    """Open a model, and turn a command's flags and its preset into arguments for `load`.

    With `allow_config`, the model may be a config file, which stands for that shape with random weights.
    """
    from qbackend.calibration.files import DataFile
    from qbackend.checkpoints.files import is_gguf_path
    from qbackend.checkpoints.options import pop_options
    from qbackend.checkpoints.pretrained import open_source
    from qbackend.checkpoints.random_init import RandomWeights
    from qbackend.core.devices import find_devices
    from qbackend.core.registry import registry
    from qbackend.loading.options import with_preset

    given = asdict(flags)
    given["adapter"] = {"true": True, "false": False}.get(str(flags.adapter).lower(), flags.adapter)
    source_options = pop_options(given, SOURCE_FLAGS)
    preset = given.pop("preset")
    column = given.pop("column")
    given["max_memory"] = _budgets(flags.max_memory) if flags.max_memory else None
    options: dict[str, Any] = {"device": "auto"} | with_preset(preset, given)
    if column is not None and isinstance(options.get("calibration"), str) and options["calibration"] != "auto":
        options["calibration"] = DataFile(options["calibration"], column)
    if isinstance(options["device"], str) and "," in options["device"]:
        options["device"] = [name.strip() for name in options["device"].split(",")]
    # The devices come first, so that a missing one is reported before anything is downloaded.
    home = find_devices(options["device"], options.get("fallback")).devices[0]

    source: Source
    if allow_config and os.path.isfile(model) and not is_gguf_path(model):
        source = RandomWeights(Path(model), registry().backend(home.type).work_device(home))
    else:
        source = open_source(model, source_options)

    options.setdefault("quant", None if source.quantized_specs else DEFAULT_QUANT)
    if options["quant"] == "none":
        options["quant"] = None
    return source, options


def _budgets(entries: list[str]) -> dict[str, str]:
    budgets = {}
    for entry in entries:
        device, equals, size = entry.partition("=")
        if not equals:
            raise OptionError(f"--max-memory needs a device and a size, such as cuda:0=20GiB, not {entry!r}.")
        budgets[device] = size
    return budgets
