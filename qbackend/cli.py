"""The `qbackend` command. Each command imports what it needs, so that `--help` answers at once."""

import io
import os
import sys
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from qbackend.errors import OptionError, QBackendError, first_line

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from qbackend.checkpoints.source import Source
    from qbackend.utils.tables import Result

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUANT = "nf4"
DEFAULT_PROMPT = "In three sentences, why is the sky blue?"
MOST_TOKENS = 2**31 - 1

app = typer.Typer(
    help="Quantized inference for transformers models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(help="A hub id, a folder, or a GGUF file such as owner/repository/model.gguf.")]
Quant = Annotated[
    str | None,
    typer.Option(help="nf4, int8-gptq, fp8, a plugin's name, or none. [default: the checkpoint's, else nf4]"),
]
Device = Annotated[str | None, typer.Option(help="auto (the default), cpu, cuda, cuda:1, hpu, or several with commas.")]
Preset = Annotated[str | None, typer.Option(help="smallest, accurate, fastest, qlora, vllm, or a YAML file.")]
Dtype = Annotated[str | None, typer.Option(help="auto (the default), bfloat16, float16 or float32.")]
Skip = Annotated[list[str] | None, typer.Option(help="A pattern of layers to leave dense. May be repeated.")]
Calibration = Annotated[str | None, typer.Option(help="A text or JSONL file, or auto.")]
KVCache = Annotated[str | None, typer.Option(help="auto (the default, which is the compute dtype) or fp8.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        try:
            print(f"qbackend {metadata.version('qbackend')}", flush=True)
        except metadata.PackageNotFoundError as error:
            raise QBackendError("This copy of qbackend was not installed, so it has no version.") from error
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _show(result: "Result", as_json: bool) -> None:
    from qbackend.utils.tables import json_text

    # Flushed, so that a closed pipe or a full disk is met here and not while Python exits.
    print(json_text(result.to_dict()) if as_json else result, flush=True)


def _open(model: str, trust: bool, *, allow_config: bool = False, **flags: object) -> tuple["Source", dict[str, Any]]:
    """Open a model, and turn a command's flags and its preset into arguments for `load`.

    With `allow_config`, the model may be a config file, which stands for that shape with random weights.
    """
    from qbackend.checkpoints.files import is_gguf_path
    from qbackend.checkpoints.pretrained import open_source
    from qbackend.checkpoints.random_init import RandomWeights
    from qbackend.core.devices import find_devices
    from qbackend.core.registry import registry
    from qbackend.loading.options import with_preset

    preset = cast(str | None, flags.pop("preset", None))
    options: dict[str, Any] = {"device": "auto"} | with_preset(preset, flags)
    if isinstance(options["device"], str) and "," in options["device"]:
        options["device"] = [name.strip() for name in options["device"].split(",")]
    # The devices come first, so that a missing one is reported before anything is downloaded.
    home = find_devices(options["device"], options.get("fallback")).devices[0]

    source: Source
    if allow_config and os.path.isfile(model) and not is_gguf_path(model):
        source = RandomWeights(Path(model), registry().backend(home.type).work_device(home))
    else:
        source = open_source(model, {"trust_remote_code": trust})

    options.setdefault("quant", None if source.quantized_specs else DEFAULT_QUANT)
    if options["quant"] == "none":
        options["quant"] = None
    return source, options


def _one_line_summary(report: dict[str, Any]) -> str:
    summary = f"{report['model']}: {report['quant'] or 'dense'}, {report['dtype']} on {', '.join(report['devices'])}"
    return f"{summary}, checked" if report["check"]["passed"] else summary


def _devices_to_compare(text: str, with_trace: bool) -> list["torch.device"]:
    """The two devices that `--devices` names, or only the last if a trace file is the other side."""
    from qbackend.core.devices import find_devices

    names = text.split(",")
    if with_trace:
        names = names[-1:]
    elif len(names) != 2:
        raise OptionError(f"--devices needs two devices with a comma between them, not {text!r}.")
    return [find_devices(name.strip(), None).devices[0] for name in names]


@app.command()
def run(
    model: Model = DEFAULT_MODEL,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="What to ask.")] = DEFAULT_PROMPT,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    preset: Preset = None,
    skip: Skip = None,
    calibration: Calibration = None,
    kv_cache: KVCache = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    show_report: Annotated[bool, typer.Option("--report", help="Also print what was chosen and checked.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Load a model and stream its answer to a prompt."""
    from qbackend.loading.load import load
    from qbackend.loading.report import report
    from qbackend.tools.chat import answer, encode_prompt, sampling_settings
    from qbackend.utils.tables import json_text, printable

    sampling = sampling_settings(temperature)
    source, options = _open(
        model,
        trust,
        preset=preset,
        quant=quant,
        device=device,
        dtype=dtype,
        skip=skip,
        calibration=calibration,
        kv_cache=kv_cache,
    )
    tokenizer = source.tokenizer
    ids = encode_prompt(cast("PreTrainedModel", source.skeleton), tokenizer, prompt)
    loaded = load(source, **options)
    if not as_json and not show_report:
        print(printable(_one_line_summary(report(loaded).to_dict())), end="\n\n", file=sys.stderr)

    started = time.perf_counter()
    tokens = answer(loaded, tokenizer, ids, max_new_tokens, sampling, stream=not as_json)
    rate = len(tokens) / (time.perf_counter() - started)
    final_report = report(loaded)  # which counts the call
    if as_json:
        facts = final_report.to_dict()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        print(json_text({"text": text, "tokens": len(tokens), "tokens_per_second": rate, "report": facts}), flush=True)
    else:
        print(f"\n{len(tokens)} tokens, {rate:.1f} tokens/s", file=sys.stderr)
        if show_report:
            print(f"\n{final_report}", file=sys.stderr)


@app.command()
def quantize(
    model: Model,
    output: Annotated[str, typer.Option("--output", "-o", help="The folder to write.")],
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    preset: Preset = None,
    skip: Skip = None,
    calibration: Calibration = None,
    evaluation: Annotated[
        str | None, typer.Option("--eval", help="A text or JSONL file to measure the loss on.")
    ] = None,
    kv_cache: Annotated[str | None, typer.Option(help="fp8 also measures the loss with an FP8 KV cache.")] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Quantize a model, write it with its side files as a standard checkpoint, and measure what was lost."""
    from qbackend.tools.quantize import export

    source, options = _open(
        model,
        trust,
        preset=preset,
        quant=quant,
        device=device,
        dtype=dtype,
        skip=skip,
        calibration=calibration,
        kv_cache=kv_cache,
    )
    _show(export(source, output, evaluation, **options), as_json)


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A hub id, a folder, a GGUF file, or a config file.")],
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    preset: Preset = None,
    skip: Skip = None,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens of KV cache to plan for.")] = None,
    kv_cache: KVCache = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Show what would go where, and the memory that it would take, without reading any weight."""
    from qbackend.loading.load import plan as plan_load

    source, options = _open(
        model,
        trust,
        allow_config=True,
        preset=preset,
        quant=quant,
        device=device,
        dtype=dtype,
        skip=skip,
        context=context,
        kv_cache=kv_cache,
    )
    _show(plan_load(source, **options), as_json)


@app.command()
def devices(as_json: Json = False) -> None:
    """List the devices that can be used, and why others cannot."""
    from qbackend.tools import inventory

    _show(inventory.devices(), as_json)


@app.command()
def bench(
    model: Annotated[
        str, typer.Argument(help="A hub id, a folder, a GGUF file, or a config file for random weights.")
    ] = DEFAULT_MODEL,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize_head: Annotated[bool, typer.Option("--quantize-head", help="Hold the output head in 8 bits.")] = False,
    kv_cache: KVCache = None,
    batch: Annotated[int, typer.Option(min=1, max=MOST_TOKENS)] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS)] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, max=MOST_TOKENS)] = 128,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Time generate(): tokens a second, memory, and the fraction of the device's bandwidth."""
    from qbackend.loading.load import load
    from qbackend.tools.speed import Benchmark, require_timeable

    source, options = _open(
        model,
        trust,
        allow_config=True,
        quant=quant,
        device=device,
        dtype=dtype,
        quantize_head=quantize_head,
        kv_cache=kv_cache,
    )
    require_timeable(source.skeleton, batch, prompt_tokens, new_tokens)
    # Calibration changes the codes, but not the speed. Answers to random tokens would flatter speculation.
    loaded = load(source, **options, calibration=False, speculate=False, context=batch * (prompt_tokens + new_tokens))
    _show(Benchmark(loaded, batch, prompt_tokens, new_tokens), as_json)


@app.command()
def compare(
    model: Model,
    devices: Annotated[str, typer.Option(help="Two with a comma, or one to go with a trace.")] = "cpu,auto",
    quant: Quant = None,
    dtype: Dtype = None,
    trace: Annotated[str | None, typer.Option(help="Compare with this trace from another machine.")] = None,
    save_trace: Annotated[str | None, typer.Option(help="Write a trace here, and compare nothing.")] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the error by block.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Compare one set of codes on two devices, block by block. Exits with 1 if they disagree."""
    from qbackend.loading.load import load
    from qbackend.tools import trace_file
    from qbackend.tools.compare import Comparison
    from qbackend.tools.trace_file import Trace
    from qbackend.utils.tables import json_text

    if "" in (trace, save_trace):
        raise OptionError("The trace has no name. Name a file.")
    if trace and save_trace:
        raise OptionError("--save-trace compares nothing, so it cannot go with --trace.")
    sides = _devices_to_compare(devices, with_trace=bool(trace or save_trace))
    reference = Trace.read(trace) if trace else None
    source, options = _open(model, trust, quant=quant, device=sides[-1], dtype=dtype)
    loaded = load(source, **options)
    if save_trace:
        trace_file.save_trace(loaded, save_trace)
        if as_json:
            print(json_text({"trace": save_trace}), flush=True)
        return

    candidate = Trace.of(loaded, None, reference)
    if reference is None:
        # The same model moves, since calibrating twice could give other codes.
        moved = cast("torch.nn.Module", loaded).to(sides[0])
        reference = Trace.of(moved, None, candidate)
    comparison = Comparison(reference, candidate)
    comparison.plots = plot
    _show(comparison, as_json)
    raise typer.Exit(0 if comparison.to_dict()["agree"] else 1)


@app.command()
def conformance(
    device: Annotated[str | None, typer.Option(help="[default: every device]")] = None,
    quant: Annotated[str | None, typer.Option(help="[default: every quantizer and encoding]")] = None,
    only: Annotated[str, typer.Option(help="A shell-style pattern over the cases' names.")] = "*",
    seed: int = 0,
    junit: Annotated[typer.FileBinaryWrite | None, typer.Option(help="Also write JUnit XML here.", lazy=False)] = None,
    as_json: Json = False,
) -> None:
    """Hold every backend, kernel, quantizer and format to the suite. Exits with 1 unless it passes."""
    from qbackend.conformance.runner import Selection, run_suite

    verdict = run_suite(Selection(device, quant, only, seed))
    if junit:
        junit.write(verdict.junit())
        junit.flush()
    _show(verdict, as_json)
    raise typer.Exit(0 if verdict.passed else 1)


def _complain(kind: str, message: object) -> None:
    from qbackend.utils.tables import printable

    print(f"{kind}: {printable(message)}", file=sys.stderr)


def main() -> None:
    """Run the command line. Warnings and expected errors print as one line, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            app()
        except QBackendError as error:
            _complain("error", error)
            sys.exit(1)
        except (MemoryError, OSError) as error:
            _complain("error", f"The system refused a request: {first_line(error)}")
            sys.exit(1)
