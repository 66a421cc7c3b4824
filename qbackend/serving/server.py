"""Loads the model in this process, and serves it through another that speaks HTTP."""

import multiprocessing
import queue
import threading
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from socket import socket
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.cli.serving.utils import freeze_garbage_collector, run_until_parent_exits, set_serve_log_level
from transformers.utils import logging

from qbackend.checkpoints.source import Source
from qbackend.errors import CheckpointError, OptionError, QBackendError, SlowPathWarning, first_line
from qbackend.loading.load import load
from qbackend.serving.api import Served, answer_http
from qbackend.serving.runner import BatchingRunner, Runner, batching_refusal, unbatched_settings
from qbackend.tools.prompts import load_processor, max_seq_len, reads_media, text_generator
from qbackend.utils.text import MARKER

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Settings:
    """What the command's flags say of the server."""

    name: str
    batching: str  # "auto", "always" or "never"
    fetches_urls: bool


def serve(
    source: Source,
    options: dict[str, Any],
    settings: Settings,
    listener: socket,
    on_loaded: Callable[[PreTrainedModel, int], None],
) -> None:
    """Load a model with these options and answer requests until interrupted. `on_loaded` also gets their limit."""
    skeleton = text_generator(source.skeleton)
    if skeleton.config.is_encoder_decoder:
        raise OptionError(f"transformers' server takes no encoder-decoder, such as {type(skeleton).__name__}.")
    processor = _processor(source)
    context = options.get("context", DEFAULT_CONTEXT)
    longest_request = min(context, max_seq_len(skeleton))
    batch_tokens = 0 if settings.batching == "never" else context
    options = options | {"context": longest_request + batch_tokens}
    model = load(source, **options)

    spawn = multiprocessing.get_context("spawn")
    requests = spawn.Queue()
    results = spawn.Queue()
    results.cancel_join_thread()  # at exit there is no reader left to wait for
    served = Served(
        settings.name, model.config, model.generation_config, processor, longest_request, settings.fetches_urls
    )
    api = spawn.Process(
        target=run_until_parent_exits, args=(answer_http, served, listener, requests, results), daemon=True
    )

    def send_results(*message: object) -> None:
        results.put(message)

    api.start()
    try:
        if settings.batching != "never" and _can_batch(model, longest_request, settings):
            runner: Runner = BatchingRunner(
                model, source.tokenizer, send_results, context, settings.batching == "always"
            )
        else:
            runner = Runner(model, source.tokenizer, send_results)
        with closing(runner):
            on_loaded(model, longest_request)
            _run_requests(runner, requests, api)
    finally:
        api.kill()  # asked politely, it would wait for answers that will not come


def _processor(source: Source) -> PreTrainedTokenizerBase | ProcessorMixin:
    """What turns a request into the model's inputs."""
    tokenizer = source.tokenizer
    if not tokenizer.is_fast:
        raise CheckpointError(f"transformers' server needs a tokenizer.json, which {source.name!r} lacks.")
    if not reads_media(source.skeleton):
        return tokenizer
    try:
        return load_processor(source)
    except CheckpointError as error:
        # The server gives a tokenizer's template plain strings, which those of some vision models silently drop.
        turns = [{"role": "user", "content": MARKER}]
        if not tokenizer.chat_template or MARKER not in tokenizer.apply_chat_template(turns, tokenize=False):
            raise
        warnings.warn(f"Only text will be served. {error}", RuntimeWarning, stacklevel=2)
        return tokenizer


def _can_batch(model: PreTrainedModel, longest_request: int, settings: Settings) -> bool:
    reason = batching_refusal(model, longest_request)
    if reason and settings.batching == "always":
        raise OptionError(f"--batching always is impossible: {reason}.")
    if reason:
        warnings.warn(f"Requests will be answered one at a time: {reason}.", SlowPathWarning, stacklevel=2)
    elif names := unbatched_settings(model, {}):
        message = f"The model's generation config sets {', '.join(names)}. Requests that keep that run one at a time."
        warnings.warn(message, SlowPathWarning, stacklevel=2)
    return reason is None


def _run_requests(runner: Runner, requests: Queue, api: BaseProcess) -> None:
    set_serve_log_level(logging.INFO)
    threading.Thread(target=runner.log_stats, daemon=True).start()
    freeze_garbage_collector()
    while api.is_alive() and runner.failure is None:
        try:
            method, request_id, *arguments = requests.get(timeout=1)
        except queue.Empty:
            continue
        try:
            getattr(runner, method)(request_id, *arguments)
        except Exception as error:  # it fails the request, and not the server
            plain_type = ValueError if isinstance(error, ValueError) else RuntimeError  # status 400 or 500
            runner.send_results([], [], [(request_id, plain_type(first_line(error)))])
    if runner.failure is not None:
        raise QBackendError(f"Continuous batching has failed: {first_line(runner.failure)}")
    raise QBackendError(f"The process that speaks HTTP has ended with code {api.exitcode}.")
