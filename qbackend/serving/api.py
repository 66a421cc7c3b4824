"""The process that speaks HTTP: transformers' application, held to one model and to `rules`."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.queues import Queue
from typing import Any, cast

import uvicorn
from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelLoader, ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, Detokenizer, GenerationState, prompt_length

from qbackend.errors import OptionError, first_line
from qbackend.serving import rules

# transformers has others, which load and unload models, or serve other kinds of them.
ROUTES = ("/health", "/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/responses")


@dataclass(frozen=True)
class Served:
    """All that this process knows of the model."""

    name: str
    config: PretrainedConfig
    generation_config: GenerationConfig
    processor: PreTrainedTokenizerBase | ProcessorMixin
    longest_request: int  # in tokens, of prompt and answer together
    fetches_urls: bool


class _Loader(ModelLoader):
    """Gives what the model's process has already loaded, whatever the name."""

    def __init__(self, served: Served) -> None:
        self.served = served

    def load_config(self, model_id: str) -> tuple[PretrainedConfig, GenerationConfig]:
        return self.served.config, self.served.generation_config

    def load_processor(self, model_id: str) -> Any:
        return self.served.processor


class _Client(EngineClient):
    """Ends each answer where the context does."""

    loader: _Loader

    def _fit(self, inputs: dict, settings: dict) -> None:
        """In place, since the handler tells from these settings why the answer ended."""
        room = self.loader.served.longest_request - prompt_length(inputs)
        settings["max_new_tokens"] = min(settings["max_new_tokens"], room)

    async def generate_non_streaming(self, inputs: dict, generation_kwargs: dict) -> tuple[str, int, list[int]]:
        self._fit(inputs, generation_kwargs)
        return await super().generate_non_streaming(inputs, generation_kwargs)

    def generate_streaming(
        self, inputs: dict, generation_kwargs: dict, response_parser: Any = None
    ) -> tuple[asyncio.Queue, Detokenizer]:
        self._fit(inputs, generation_kwargs)
        return super().generate_streaming(inputs, generation_kwargs, response_parser)


class _OneModel(ModelManager):
    """Has no way to load a model."""

    def preload_engine(self, force_model: str, engine_connection: tuple | None) -> None:
        self._client = _Client(force_model, self.loader, self.generation_state, connection=engine_connection)
        self.engines[force_model] = self._client

    def get_engine(self, model: str | None) -> EngineClient:
        if model not in (None, self.force_model):
            raise OptionError(f"This server has only the model {self.force_model!r}.")
        return self._client

    def list_models(self, cache_dir: str | None = None) -> list[dict]:
        return [{"id": self.force_model, "object": "model", "created": 0, "owned_by": "qbackend"}]


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """transformers checks the names of a request's fields, but not what is in them."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TemplateError, TypeError) as error:
        raise OptionError(f"The request is malformed: {type(error).__name__}: {first_line(error)}") from error


class _Guard(BaseHandler):
    """Goes before one of transformers' handlers."""

    @property
    def _served(self) -> Served:
        return cast(_Loader, self.model_manager.loader).served

    async def handle_request(self, body: dict, request_id: str) -> Any:
        with _as_bad_request():
            rules.check_fields(body)
            return await cast(Any, super()).handle_request(body, request_id)

    def render_messages(self, engine: EngineClient, messages: list[dict], body: dict) -> dict:
        converted = self.get_processor_inputs_from_messages(messages, engine.modality)
        rules.check_turns(messages, converted, self._served.fetches_urls)
        return super().render_messages(engine, messages, body)

    def _build_generation_kwargs(self, body: dict, model_generation_config: GenerationConfig) -> dict:
        return rules.checked_settings(body, super()._build_generation_kwargs(body, model_generation_config))

    def _check_prompt_length(self, engine: EngineClient, inputs: dict) -> None:
        length = prompt_length(inputs)
        if not 0 < length < self._served.longest_request:
            raise OptionError(
                f"The prompt has {length} tokens, and there is room for 1 to {self._served.longest_request - 1}. "
                "The limit is the model's context length, or the server's --context if that is less."
            )


class _Chat(_Guard, ChatCompletionHandler):
    pass


class _Completions(_Guard, CompletionHandler):
    pass


class _Responses(_Guard, ResponseHandler):
    pass


async def _refusal(_: Request, error: Exception) -> JSONResponse:
    """In OpenAI's form. From transformers' own, the openai client would show only the status."""
    message = str(error.detail if isinstance(error, HTTPException) else error)
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status_code=400)


def answer_http(served: Served, listener: socket.socket, requests: Queue, results: Queue) -> None:
    """Serve until the process is stopped. The model's process reads `requests` and writes `results`."""
    # To the handlers this only means token ids in lists, which cross between processes faster than tensors.
    state = GenerationState(continuous_batching=isinstance(served.processor, PreTrainedTokenizerBase))
    manager = _OneModel(_Loader(served), state, force_model=served.name, engine_connection=(requests, results, 0))
    no_handler: Any = None
    app = build_server(
        manager,
        chat_handler=_Chat(manager, state),
        completion_handler=_Completions(manager, state),
        response_handler=_Responses(manager, state),
        transcription_handler=no_handler,
        systemone_handler=no_handler,
    )
    app.router.routes = [route for route in app.router.routes if getattr(route, "path", None) in ROUTES]
    app.add_exception_handler(ValueError, _refusal)
    app.add_exception_handler(HTTPException, _refusal)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])
