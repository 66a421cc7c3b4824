"""A conversation gives the answers of a fresh `generate()`, and `qbackend chat` behaves on a real terminal."""

import re
import sys
import threading

import pytest
import torch
import transformers
from chat_helpers import TEMPLATE, ascii_tokenizer, endless, save_chat_model
from helpers import calls, tiny_model
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.tools.conversation import Conversation
from qbackend.tools.prompts import encode_turns
from qbackend.utils import compat

GREEDY = {"do_sample": False}
# As those of reasoning models do, it leaves out the start of every earlier answer.
REWRITING = TEMPLATE.replace("turn.content", "turn.content[3:] if turn.role == 'assistant' else turn.content")


def load(kind, device="cpu"):
    if kind == "recurrent":
        if not compat.IS_V5:
            pytest.skip("the fused step needs transformers 5 for it")
        model = tiny_stock_model("Qwen3_5ForCausalLM")
        model.generation_config = transformers.GenerationConfig(suppress_tokens=list(range(128, 320)))
    elif kind == "window":
        model = endless(tiny_model("mistral", vocab_size=128, initializer_range=0.2, sliding_window=16))
    else:
        model = endless(tiny_model(kind, vocab_size=128))
    return qbackend.load(model, "nf4", device, dtype="float32")


def say(conversation, message, max_new_tokens=8):
    return conversation.reply(message, max_new_tokens, GREEDY, threading.Event(), stream=False)


def fresh_answer(model, tokenizer, turns, max_new_tokens=8):
    ids = torch.tensor([encode_turns(tokenizer, turns)], device=model.device)
    return model.generate(ids, max_new_tokens=max_new_tokens, **GREEDY)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("kind", "reused_if_rewritten"), [("llama", 25), ("bloom", 25), ("window", 0), ("recurrent", 0)]
)
def test_the_cache_is_kept_as_far_as_it_is_true(kind, reused_if_rewritten):
    if kind == "bloom":  # it has no fused step
        config = transformers.BloomConfig(vocab_size=128, hidden_size=64, n_layer=2, n_head=2, initializer_range=0.2)
        model = qbackend.load(endless(transformers.BloomForCausalLM(config)), "nf4", "cpu")
    else:
        model = load(kind)
    for template in (TEMPLATE, REWRITING):
        tokenizer = ascii_tokenizer(template)
        conversation = Conversation(model, tokenizer, system="Be brief.")
        reused = []
        for message in ("Who are", "you, and", "why?"):
            reply = say(conversation, message)
            turns = [{"role": "system", "content": "Be brief."}, *conversation.turns[:-1]]
            assert reply.tokens == fresh_answer(model, tokenizer, turns)
            reused.append(reply.reused_tokens)
        if template == TEMPLATE:
            assert reused == [0, 25 + 7, 25 + 8 + 14 + 7]
        elif reused_if_rewritten or compat.IS_V5:
            assert reused_if_rewritten <= reused[1] <= reused_if_rewritten * 1.2
    assert (calls(model)["fused"] > 0) == (kind != "bloom")


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(device):
    model = load("llama", device)
    tokenizer = ascii_tokenizer()
    conversation = Conversation(model, tokenizer, system="S", context=100)
    replies = []
    for number in range(12):
        replies.append(say(conversation, f"turn {number}"))
        turns = [{"role": "system", "content": "S"}, *conversation.turns[:-1]]
        assert len(encode_turns(tokenizer, turns)) + 8 <= 100
        assert replies[-1].tokens == fresh_answer(model, tokenizer, turns)
    forgotten = [reply.forgotten_exchanges for reply in replies]
    assert sum(forgotten) + len(conversation.turns) // 2 == 12
    assert 1 < sum(map(bool, forgotten)) <= 3

    before = list(conversation.turns)
    with pytest.raises(qbackend.OptionError, match="has 210 tokens, and there is room for 1 to 99"):
        say(conversation, "a" * 200)
    assert conversation.turns == before
    assert say(conversation, "a" * 86).is_cut_short
    assert len(conversation.turns[-1]["content"]) == 4


def test_on_a_terminal(tmp_path):
    pexpect = pytest.importorskip("pexpect")
    folder = save_chat_model(tmp_path, max_position_embeddings=30_000)
    # Greedy answers are then 40 escape characters, and after "~" they go on and on.
    biases = [[[27], 100.0], [[ord("~"), ord("<"), ord("a"), ord(">"), 32], 200.0], [[32, 32], 200.0]]
    biases.append([[27] * 40 + [1], 200.0])
    transformers.GenerationConfig(sequence_bias=biases, eos_token_id=1, pad_token_id=0).save_pretrained(folder)
    arguments = ["-m", "qbackend", "chat", str(folder), "--device", "cpu", "--max-new-tokens", "20000"]
    terminal = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=300)

    def answer_to(keys):
        terminal.send(keys)
        terminal.expect(r"\[(\d+ tokens, [^\]]*)\]")
        shown = terminal.before + terminal.match[1]
        terminal.expect(">>> ")
        return shown

    try:
        terminal.expect(">>> ")
        first = answer_to("Hello\r")
        assert r"\x1b" * 40 in first
        assert "\x1b\x1b" not in first
        assert "0 from the cache" in first

        terminal.send("never sent")
        terminal.expect("never sent")
        terminal.sendintr()
        terminal.expect(">>> ")
        up_arrow = "\x1b[A"
        assert re.search(r"(?s)Hello.* 51 from the cache", answer_to(f"{up_arrow}\r"))

        terminal.send("~\r")
        terminal.expect(" " * 10)
        stopped = answer_to("\x03")
        assert stopped.endswith("stopped")
        count = int(re.search(r"(\d+) tokens,", stopped)[1])
        assert f" {2 * 52 + 7 + count - 1} from the cache" in answer_to("Go on\r")

        terminal.send("/clear\r")
        terminal.expect(">>> ")
        assert " 3 from the cache" in answer_to("Bye\r")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    finally:
        terminal.close()
    assert terminal.exitstatus == 0
