"""Tiny models that can chat, and a server to run them."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from helpers import tiny_model

from qbackend.cli.serve import TRANSFORMERS_RELEASE

TEMPLATE = "{% for turn in messages %}<{{ turn.role[0] }}>{{ turn.content }}{% endfor %}<a>"


def ascii_tokenizer(template=TEMPLATE):
    """One token for each character, so that any answer reads back as the same tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, merges=[]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def endless(model):
    """The model, which now never ends an answer by itself."""
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def save_chat_model(folder, **changes):
    endless(tiny_model("llama", vocab_size=128, initializer_range=0.2, **changes)).save_pretrained(folder)
    ascii_tokenizer().save_pretrained(folder)
    return folder


@contextmanager
def serving(model, *flags):
    """`qbackend serve` on a free loopback port, with a `client` for it. Ctrl-C must end it cleanly."""
    openai = pytest.importorskip("openai")
    if not transformers.__version__.startswith(f"{TRANSFORMERS_RELEASE}."):
        pytest.skip(f"the server needs transformers {TRANSFORMERS_RELEASE}")
    command = [sys.executable, "-m", "qbackend", "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        notes = Path(log.name).read_text
        try:
            while not (found := re.search(r"Serving .* at (\S+)/v1", notes())):
                assert process.poll() is None, notes()
                time.sleep(0.1)
            with openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", max_retries=0, timeout=300) as client:
                yield SimpleNamespace(client=client, url=found[1], pid=process.pid, notes=notes)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130, notes()
            assert "Traceback" not in notes(), notes()
        finally:
            process.kill()
