"""`qbackend chat`."""

import io
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qbackend.cli.flags import DEFAULT_MODEL, Model, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import complain, note, one_line_summary
from qbackend.cli.sampling_flags import SamplingFlags, System
from qbackend.errors import OptionError, QBackendError

if TYPE_CHECKING:
    from qbackend.tools.conversation import Conversation

PROMPT = ">>> "
KEYS = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit ends the chat."


@with_flag_groups()
def chat(
    model: Model = DEFAULT_MODEL,
    *,
    system: System = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For each answer.")] = 2048,
    sampling: SamplingFlags,
    flags: LoadFlags,
) -> None:
    """Talk with a model in the terminal. When --context or the model's own is full, the oldest turns are dropped."""
    from qbackend.loading.load import load
    from qbackend.tools.conversation import Conversation
    from qbackend.tools.prompts import encode_prompt, text_generator

    settings = sampling.settings()
    source, options = open_model(model, flags)
    skeleton = text_generator(source.skeleton)
    if not source.tokenizer.chat_template:
        raise OptionError(f"{source.name!r} has no chat template. Use its instruction-tuned version, or qbackend run.")
    encode_prompt(skeleton, source.tokenizer, "Hello", system)  # some templates refuse a system prompt
    loaded = load(source, **options)
    sampling.set_seed()
    conversation = Conversation(loaded, source.tokenizer, system, options.get("context"))

    note(one_line_summary(loaded))
    for message in _messages():
        if message.strip() == "/exit":
            break
        if message.strip() == "/clear":
            conversation.turns.clear()
            continue
        try:
            _reply(conversation, message, max_new_tokens, settings)
        except QBackendError as error:
            if not sys.stdin.isatty():  # a script's later lines count on this one
                raise
            complain("error", error)


def _messages() -> Iterator[str]:
    """The lines that are typed or piped in, apart from blank ones."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that the error can show where the text is bad
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
        return
    import readline  # gives input() editing and a history

    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    note(KEYS, end="\n\n")
    while True:
        try:
            line = input(PROMPT)
        except KeyboardInterrupt:
            print()
            continue
        except EOFError:
            print()
            return
        if line.strip():
            yield line


def _reply(conversation: "Conversation", message: str, max_new_tokens: int, settings: dict[str, Any]) -> None:
    started = time.perf_counter()
    with _ctrl_c_as_event() as stop:
        reply = conversation.reply(message, max_new_tokens, settings, stop, stream=True)
    rate = len(reply.tokens) / (time.perf_counter() - started)

    facts = [f"{len(reply.tokens)} tokens", f"{rate:.1f} tokens/s", f"{reply.reused_tokens} from the cache"]
    if stop.is_set():
        facts.append("stopped")
    elif reply.is_cut_short:
        facts.append("cut short at the limit")
    if reply.forgotten_exchanges:
        facts.append(f"the context was full, so the oldest {2 * reply.forgotten_exchanges} turns were dropped")
    note(f"[{', '.join(facts)}]", end="\n\n")


@contextmanager
def _ctrl_c_as_event() -> Iterator[threading.Event]:
    """An exception in the middle of a step would spoil the cache. A second Ctrl-C raises one, and ends the chat."""
    event = threading.Event()

    def on_ctrl_c(*_: object) -> None:
        if event.is_set() or not sys.stdin.isatty():
            raise KeyboardInterrupt
        event.set()

    previous = signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
