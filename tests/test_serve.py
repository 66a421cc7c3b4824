"""`qbackend serve`, through the real `openai` client."""

import base64
import http.server
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from unittest.mock import Mock

import psutil
import pytest
import torch
import transformers
from chat_helpers import ascii_tokenizer, endless, save_chat_model, serving
from helpers import tiny_model
from typer.testing import CliRunner

import qbackend
from qbackend.cli import app
from qbackend.cli.serve import TRANSFORMERS_RELEASE
from qbackend.serving import rules
from qbackend.tools.prompts import encode_turns

openai = pytest.importorskip("openai")
if not transformers.__version__.startswith(f"{TRANSFORMERS_RELEASE}."):
    pytest.skip(f"the server needs transformers {TRANSFORMERS_RELEASE}", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

CONTEXT = 30_000
LOAD = {"quant": "nf4", "device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--name", "tiny", "--device", "cpu", "--context", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def expected(folder):
    """What `generate()` answers to a message."""
    model = qbackend.load(folder, **LOAD)
    tokenizer = ascii_tokenizer()

    def answer(message, count=24, **settings):
        ids = torch.tensor([encode_turns(tokenizer, user(message))])
        return tokenizer.decode(model.generate(ids, max_new_tokens=count, **settings)[0, ids.shape[1] :])

    return answer


def user(content):
    return [{"role": "user", "content": content}]


def create(server, message="Hello", **fields):
    return server.client.chat.completions.create(
        **{"model": "tiny", "messages": user(message), "max_tokens": 24} | fields
    )


def ask(server, message="Hello", **fields):
    if fields.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in create(server, message, **fields))
    return create(server, message, **fields).choices[0].message.content


def start_endless(server):
    stream = create(server, max_tokens=CONTEXT, stream=True)
    next(stream)
    next(stream)
    return stream


def seconds_until_idle(server):
    """The CPU time that the model's process takes from now until it rests."""
    process = psutil.Process(server.pid)
    times = [sum(process.cpu_times()[:2])]
    while len(times) < 4 or times[-1] - times[-4] > 0.02:
        time.sleep(0.2)
        times.append(sum(process.cpu_times()[:2]))
    return times[-1] - times[0]


def test_each_route_gives_the_answer_of_generate(server, expected):
    answer = expected("Hello")
    assert len(set(answer)) > 4
    assert ask(server) == answer
    assert ask(server, stream=True) == answer
    assert server.client.completions.create(model="tiny", prompt="<u>Hello<a>", max_tokens=24).choices[0].text == answer
    assert server.client.responses.create(model="tiny", input="Hello", max_output_tokens=24).output_text == answer
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.url.startswith("http://127.0.0.1:")


def test_several_clients_are_answered_while_another_still_is(server, expected):
    messages = [f"Question {number}" * number for number in range(1, 7)]
    with start_endless(server), ThreadPoolExecutor(len(messages)) as pool:
        answers = pool.map(lambda message: ask(server, message, stream=len(message) % 20 == 0), messages)
        assert list(answers) == [expected(message) for message in messages]
        # The model's own config is greedy, where transformers' server would ignore a temperature.
        assert len({ask(server, temperature=2) for _ in range(3)}) == 3
        assert ask(server, temperature=2, top_p=0) == expected("Hello")
        assert ask(server, temperature=2, extra_body={"generation_config": '{"top_k": 1}'}) == expected("Hello")
    assert seconds_until_idle(server) < 1


def test_settings_that_the_batch_lacks_still_apply(server, expected):
    assert ask(server, temperature=1, seed=1) == ask(server, temperature=1, seed=1) != expected("Hello")
    assert ask(server, frequency_penalty=1) == expected("Hello", repetition_penalty=2.0) != expected("Hello")
    assert ask(server, logit_bias={str(ord("z")): 100}) == "z" * 24
    assert ask(server, logit_bias={}, stop=[]) == expected("Hello")


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_client_that_leaves_stops_its_generation(server, is_batched):
    first = start_endless(server) if is_batched else None
    with pytest.raises(openai.APITimeoutError):
        create(server, max_tokens=CONTEXT, timeout=0.5)
    start_endless(server).close()
    if first is not None:
        first.close()
    assert seconds_until_idle(server) < 1


def test_a_prompt_that_is_too_long_or_empty_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="has 30006 tokens, and there is room for 1 to 29999"):
        ask(server, "a" * CONTEXT, stream=True)
    with pytest.raises(openai.BadRequestError, match="too long"):
        ask(server, "a" * 2**24)
    with pytest.raises(openai.BadRequestError, match="has 0 tokens"):
        server.client.completions.create(model="tiny", prompt="")


def test_no_other_model_is_served_or_loaded(server, tmp_path):
    other = str(save_chat_model(tmp_path))
    for request in (
        lambda: ask(server, model=other),
        lambda: server.client.completions.create(model=other, prompt="a"),
        lambda: server.client.responses.create(model=other, input="a"),
    ):
        with pytest.raises(openai.BadRequestError, match="has only the model 'tiny'"):
            request()
    for path in ("/load_model", "/reset", "/v1/systemone", "/v1/audio/transcriptions"):
        with pytest.raises(openai.NotFoundError):
            server.client.post(server.url + path, body={"model": other}, cast_to=object)


def test_bad_requests_are_refused_and_harm_nothing(server, expected):
    for fields, message in [
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": [1]}, "malformed"),
        ({"top_p": 7}, "top_p must be"),
        ({"max_tokens": 0}, "from 1 up"),
        ({"extra_body": {"no_such_field": 1}}, "Unexpected fields"),
        ({"n": 2}, "does not support n=2"),
        ({"response_format": {"type": "json_object"}}, "does not support response_format"),
        ({"stop": [""]}, "stop takes"),
        ({"messages": [{"content": "no role"}]}, "malformed"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])}, "does not read"),
        ({"extra_body": {"generation_config": json.dumps({"custom_generate": "a"})}}, "may set only"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "a"}}}, "may set only"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(server, **fields)
    assert ask(server) == expected("Hello")


def test_a_port_in_use_is_reported_before_the_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["serve", "/no/such/model", "--port", str(taken.getsockname()[1])])
    assert "Cannot listen on '127.0.0.1'" in str(result.exception)


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_media_comes_inline_unless_urls_are_allowed(kind):
    def check(url, fetches_urls):
        turns = user([{"type": kind, "url": url}])
        rules.check_turns(turns, turns, fetches_urls)

    check(f"data:{kind}/any;base64,AAAA", False)
    check("http://127.0.0.1/never-opened", True)
    with pytest.raises(qbackend.OptionError, match="--fetch-urls"):
        check("http://127.0.0.1/never-opened", False)
    for path in (__file__, f"file://{__file__}", "relative"):
        with pytest.raises(qbackend.OptionError, match="reads no files"):
            check(path, True)


@pytest.mark.parametrize("streams", [False, True])
def test_a_lone_request_moves_to_the_batch_when_another_comes(device, streams):
    from qbackend.serving.runner import BatchingRunner

    dense = endless(tiny_model("llama", vocab_size=128, initializer_range=0.2, max_position_embeddings=256))
    model = qbackend.load(dense.bfloat16(), "nf4", device, batch_invariant=True)
    prompt = torch.randint(1, 128, (200,)).tolist()
    alone = model.generate(torch.tensor([prompt], device=device), max_new_tokens=56)[0, 200:].tolist()
    streamed = []
    results = Queue()

    def send_results(ids, tokens, finished):
        streamed.extend(tokens)
        for result in finished:
            results.put(result)

    runner = BatchingRunner(model, ascii_tokenizer(), send_results, cache_tokens=256, batches_lone_requests=False)
    add_request = runner.manager.add_request = Mock(wraps=runner.manager.add_request)
    try:
        changes = [{}, {}, {"repetition_penalty": 1.0}, {"seed": 0}, {"repetition_penalty": 1.5}]
        with runner._routing:  # so that all arrive before the first token
            for request_id, change in enumerate(changes):
                settings = {"do_sample": False, "max_new_tokens": 56, **change}  # each may fill the whole cache
                runner.generate(request_id, {"input_ids": prompt}, settings, stream=streams and request_id == 0)
        answers = dict(results.get(timeout=300) for _ in changes)
    finally:
        runner.close()
    assert (streamed if streams else answers[0]) == answers[1] == answers[2] == answers[3] == alone != answers[4]
    batched = [(call.kwargs["request_id"], len(call.args[0])) for call in add_request.call_args_list]
    assert batched == [("1", 200), ("2", 200), ("0", 201)]


@pytest.mark.slow
def test_a_model_that_cannot_be_batched_is_served_to_the_end_of_its_context(tmp_path):
    config = transformers.BloomConfig(vocab_size=128, hidden_size=64, n_layer=2, n_head=2)
    endless(transformers.BloomForCausalLM(config)).save_pretrained(tmp_path)
    ascii_tokenizer().save_pretrained(tmp_path)
    with serving(tmp_path, "--name", "tiny", "--context", 16) as server, ThreadPoolExecutor(2) as pool:
        assert "one at a time" in server.notes()
        for completion in pool.map(lambda message: create(server, message), ["a", "abc"]):
            assert (completion.usage.total_tokens, completion.choices[0].finish_reason) == (16, "length")


@pytest.mark.hub
@pytest.mark.slow
def test_a_vision_model_reads_inline_images_and_nothing_else(tmp_path):
    from PIL import Image

    png = io.BytesIO()
    Image.new("RGB", (512, 64), "red").save(png, "PNG")
    (tmp_path / "red.png").write_bytes(png.getvalue())

    def about(url):
        return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What color is this?"}]

    with (
        http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as mock,
        serving("HuggingFaceTB/SmolVLM-256M-Instruct", "--name", "tiny", "--context", 1024) as server,
    ):
        for url in (f"http://127.0.0.1:{mock.server_port}/red.png", str(tmp_path / "red.png")):
            with pytest.raises(openai.BadRequestError, match="This server"):
                ask(server, about(url))
            with pytest.raises(openai.BadRequestError, match="This server"):
                server.client.responses.create(model="tiny", input=[{"type": "input_image", "image_url": url}])
        mock.socket.setblocking(False)
        with pytest.raises(BlockingIOError):  # nothing has connected
            mock.socket.accept()
        assert "red" in ask(server, about(f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}")).lower()
