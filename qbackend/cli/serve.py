"""`qbackend serve`."""

import ipaddress
import socket
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from qbackend.cli.flags import Model, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import complain, note, one_line_summary
from qbackend.errors import OptionError, QBackendError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TRANSFORMERS_RELEASE = "5.27"  # as in the `serve` extra


class Batching(str, Enum):
    auto = "auto"
    always = "always"
    never = "never"


@with_flag_groups()
def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="The model's name in requests. [default: as given]")] = None,
    batching: Annotated[Batching, typer.Option(help="auto batches the requests that overlap.")] = Batching.auto,
    fetch_urls: Annotated[
        bool, typer.Option("--fetch-urls", help="Download the images that requests name, from any address.")
    ] = False,
    flags: LoadFlags,
) -> None:
    """Serve a model over OpenAI's API, with transformers' server.

    --context, which is 8192 by default, is the longest request and also the size of the KV cache that a batch shares.
    """
    _require_extra()
    from qbackend.serving import server

    with _listen(host, port) as listener:  # first, so that a port in use is reported before the load

        def announce(loaded: "PreTrainedModel", longest_request: int) -> None:
            address, bound_port = listener.getsockname()[:2]
            note(one_line_summary(loaded))
            if not ipaddress.ip_address(address).is_loopback:
                complain("warning", "There is no authentication, so all who can reach this address can use the model.")
            url = f"http://[{address}]:{bound_port}" if ":" in address else f"http://{address}:{bound_port}"
            note(f"Serving {settings.name!r} at {url}/v1, for requests of up to {longest_request} tokens.")

        settings = server.Settings(name or model, batching.value, fetch_urls)
        source, options = open_model(model, flags)
        server.serve(source, options, settings, listener, announce)


def _require_extra() -> None:
    import transformers

    if not transformers.__version__.startswith(f"{TRANSFORMERS_RELEASE}."):
        lack = f"transformers {TRANSFORMERS_RELEASE}, not {transformers.__version__}"
    elif not transformers.utils.import_utils.is_serve_available():
        lack = "fastapi, uvicorn and openai"
    else:
        return
    raise QBackendError(f"qbackend serve needs {lack}. Install qbackend with its extra, as qbackend[serve].")


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # as from an unset variable, and the system would take it for every address
        raise OptionError("--host is empty. Name an address, or 0.0.0.0 for all of them.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # a TypeError is a name that cannot be encoded
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {first_line(error)}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and send tokens at once
    return listener
