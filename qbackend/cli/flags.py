"""Arguments that several commands share, and a way to share a whole group of flags, which typer lacks."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_TOKENS = 2**31 - 1

Command = Callable[..., None]
Model = Annotated[str, typer.Argument(help="A hub id, a folder, or a GGUF file such as owner/repository/model.gguf.")]
ModelOrConfig = Annotated[
    str, typer.Argument(help="A hub id, a folder, a GGUF file, or a config file for random weights.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_flag_groups(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command one flag for each field of its dataclass parameters, apart from the fields in `without`."""

    def decorate(command: Command) -> Command:
        parameters = []
        groups = {}
        for name, parameter in inspect.signature(command).parameters.items():
            if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
                fields = inspect.signature(parameter.annotation).parameters
                flags = [flag for flag in fields.values() if flag.name not in without]
                groups[name] = (parameter.annotation, flags)
                parameters += [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
            else:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

        @functools.wraps(command)
        def gather_and_call(**arguments: Any) -> None:
            for name, (group, flags) in groups.items():
                arguments[name] = group(**{flag.name: arguments.pop(flag.name) for flag in flags})
            command(**arguments)

        gather_and_call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather_and_call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather_and_call

    return decorate
