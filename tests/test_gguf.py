"""GGUF files give the logits and the tokens of the models that they were converted from."""

import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from gguf_helpers import SAMPLES, contents, error_against_original, expected, load, rewrite, sample
from helpers import calls, logits, relative_error, tiny_model
from typer.testing import CliRunner

import qbackend
from qbackend import CheckpointError, OptionError
from qbackend.checkpoints.gguf.architectures import ARCHITECTURES
from qbackend.checkpoints.gguf.blocks import BLOCK_TYPES, read_weight
from qbackend.checkpoints.gguf.tokenizer import WORD_RULES
from qbackend.checkpoints.pretrained import open_source
from qbackend.cli import app
from qbackend.generation.families import in_family
from qbackend.nn.tree import quantized_layers
from qbackend.utils.gguf_compat import Reader

MODELS = sorted(path.stem for path in SAMPLES.glob("*.gguf") if not path.stem.startswith(("split", "mixed")))
TEXT = "the  value of\n\n  12345 café, it's the   object's name 🙂"  # as in gguf_files/write.py

pytestmark = pytest.mark.filterwarnings("ignore:.*passes output_hidden_states")


def write_dense(name, path):
    float32 = gguf.GGMLQuantizationType.F32
    tensors = {key: (gguf.dequantize(*tensor), float32) for key, tensor in contents(name)[1].items()}
    return rewrite(name, path, tensors=tensors)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_random_blocks_have_exactly_the_values_that_gguf_gives(type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(2**20 // block_columns, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]
    data = blocks[: len(blocks) // 3 * 3].reshape(-1, 3 * block_bytes)
    weight = read_weight(type_name, torch.from_numpy(data))
    weight.validate()
    assert len(list(weight.spec.row_runs(torch.device("cpu")))) > 1
    assert torch.equal(weight.decode(), torch.from_numpy(gguf.dequantize(data, kind)))


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_gives_the_originals_logits(name, device):
    model = load(sample(name), device=device)
    assert error_against_original(model, name) < 1e-4
    assert calls(model)["fused"] == in_family(model)
    assert error_against_original(model, name, output_hidden_states=True) < 1e-4  # on the stock forward
    has_blocks = any(kind.name == "Q8_0" for _, kind in contents(name)[1].values())
    assert bool(quantized_layers(model)) == has_blocks


def test_every_architecture_has_a_sample():
    assert {Reader(SAMPLES / f"{name}.gguf").metadata()["general.architecture"] for name in MODELS} == {*ARCHITECTURES}


@pytest.mark.slow
def test_a_file_of_mixed_types_stays_packed_and_passes_the_check(device, tmp_path):
    model = load(sample("mixed"), device=device, check="full")
    assert error_against_original(model, "mixed") < 1e-4
    assert calls(model)["fused"] == 1
    assert len({layer.stored_spec for layer in quantized_layers(model).values()}) >= 14
    assert qbackend.report(model).to_dict()["bytes"] < 1.2 * sample("mixed").stat().st_size
    with pytest.raises(CheckpointError, match="No standard format holds"):
        model.save_pretrained(tmp_path)


def test_a_tied_head_shares_the_quantized_embedding():
    model = load(sample("llama"))
    assert model.get_input_embeddings().table is model.lm_head


@pytest.mark.filterwarnings("ignore::qbackend.CompatibilityWarning")
@pytest.mark.parametrize("name", ["llama-joined", "gemma3", "qwen3moe"])
def test_a_q8_0_model_is_saved_exactly(name, tmp_path):
    load(sample(name)).save_pretrained(tmp_path)
    assert error_against_original(load(tmp_path), name) < 1e-4


def test_the_plan_gives_the_cost_of_widening():
    plan = qbackend.plan(sample("mixed"), device="cpu")
    assert [note.split()[0] for note in plan.to_dict()["notes"]] == ["IQ3_S", "Q2_K", "Q3_K"]
    assert "Q2_K is widened" in str(plan)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35"])
def test_the_load_check_passes_in_the_default_dtype(name, device):
    model = qbackend.load(sample(name), device=device)
    assert qbackend.report(model).to_dict()["check"]["passed"]


def test_llama_3_gets_its_own_rope_settings_back():
    config = open_source(sample("llama"), {}).config
    assert config.rope_scaling["rope_type"] == "llama3"
    assert config.rope_scaling["factor"] == 32


def test_gemma_3_27b_scales_its_queries_by_its_width(tmp_path):
    block = {name.removeprefix("blk.0."): tensor for name, tensor in contents("gemma3")[1].items() if "blk.0." in name}
    tensors = {f"blk.{layer}.{name}": tensor for layer in range(62) for name, tensor in block.items()}
    path = rewrite("gemma3", tmp_path / "27b.gguf", {"gemma3.block_count": 62}, tensors)
    assert open_source(path, {}).config.query_pre_attn_scalar == 8


def test_experts_of_different_types_in_one_parameter(tmp_path):
    data, kind = contents("qwen3moe")[1]["blk.0.ffn_up_exps.weight"]
    dense = {"blk.0.ffn_up_exps.weight": (gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32)}
    assert error_against_original(load(rewrite("qwen3moe", tmp_path / "m.gguf", tensors=dense)), "qwen3moe") < 1e-4


@pytest.mark.parametrize("name", ["mistral", "qwen35moe"])
def test_a_dense_file_runs_as_it_is_and_can_be_quantized(name, tmp_path):
    path = write_dense(name, tmp_path / "dense.gguf")
    assert error_against_original(load(path), name) < 1e-4
    model = load(path, "int8", calibration=False, quantize_head=True)
    assert "lm_head" in quantized_layers(model)
    assert 1e-4 < error_against_original(model, name) < 0.05


def test_options_for_transformers():
    model = load(sample("llama"), attn_implementation="eager", max_position_embeddings=99)
    assert model.config._attn_implementation == "eager"
    assert model.config.max_position_embeddings == 99
    with pytest.raises(OptionError, match="Did you mean 'context'"):
        load(sample("llama"), contxt=5)
    with pytest.raises(OptionError, match="variant= does not apply"):
        load(sample("llama"), variant="fp16")


def test_the_model_outlives_its_file(tmp_path):
    path = shutil.copy(sample("qwen35"), tmp_path / "blob")
    model = load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert error_against_original(model, "qwen35") < 1e-4


def test_the_reader_agrees_with_the_stock_one():
    reader = Reader(sample("llama"))
    settings, tensors = contents("llama")
    assert {key: value for key, value in reader.metadata().items() if not key.startswith("GGUF.")} == settings
    assert [tensor.name for tensor in reader.tensors] == list(tensors)
    assert all(np.array_equal(tensor.data, tensors[tensor.name][0]) for tensor in reader.tensors)


# Finding the file


@pytest.mark.parametrize("part", [1, 3])
def test_a_split_file_opens_from_any_part(part):
    assert error_against_original(load(SAMPLES, gguf_file=f"split-0000{part}-of-00003.gguf"), "qwen3") < 1e-4


def test_a_folder_with_one_model_needs_no_choice(tmp_path):
    for path in SAMPLES.glob("split-*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "mmproj-f16.gguf").touch()
    assert open_source(tmp_path, {}).config.model_type == "qwen3"
    shutil.copy(sample("llama"), tmp_path)
    transformers.Qwen3Config().save_pretrained(tmp_path)  # as many repositories of GGUF files have
    with pytest.raises(CheckpointError, match=r"Which one\?.* There are: llama.gguf, split-00001-of-00003.gguf.$"):
        qbackend.load_tokenizer(tmp_path)
    tiny_model("mistral").save_pretrained(tmp_path)
    assert open_source(tmp_path, {}).config.model_type == "mistral"


@pytest.fixture
def cached_repository(tmp_path):
    """The options that find `someone/model` in a cache, as a download leaves it. It has no config.json."""
    home = tmp_path / "models--someone--model"
    commit = "a" * 40
    for folder in ("refs", f".no_exist/{commit}", f"snapshots/{commit}/Q8_0"):
        (home / folder).mkdir(parents=True)
    (home / "refs" / "main").write_text(commit)
    for absent in ("config.json", "adapter_config.json"):
        (home / ".no_exist" / commit / absent).touch()
    shutil.copy(sample("llama"), home / "snapshots" / commit)
    for path in SAMPLES.glob("split-*"):
        shutil.copy(path, home / "snapshots" / commit / "Q8_0")
    return {"cache_dir": tmp_path, "local_files_only": True}


def test_a_hub_repositorys_files(cached_repository):
    with pytest.raises(CheckpointError, match=r"There are: Q8_0/split-00001-of-00003.gguf, llama.gguf"):
        load("someone/model", **cached_repository)
    with pytest.raises(CheckpointError, match=r"'lama.gguf' .* is not cached.* There are: .* llama.gguf"):
        load("someone/model/lama.gguf", **cached_repository)
    source = open_source("someone/model", {"gguf_file": "Q8_0/split-00001-of-00003.gguf", **cached_repository})
    assert source.files.hub_options["revision"] == "a" * 40
    assert open_source(source.name, cached_repository).config.model_type == "qwen3"


def test_the_hub_lists_files_that_are_not_cached(cached_repository, monkeypatch):
    stock = transformers.utils.cached_file

    def cached_file(*arguments, **options):
        return stock(*arguments, **options | {"local_files_only": True})

    monkeypatch.setattr(transformers.utils, "cached_file", cached_file)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["README.md", "b.gguf", "a.gguf"])
    with pytest.raises(CheckpointError, match=r"'someone/model/a.gguf'. There are: a.gguf, b.gguf"):
        load("someone/model", cache_dir=cached_repository["cache_dir"])


# Tokenizers


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen2"])
def test_the_tokenizer_is_the_originals(name):
    tokenizer = qbackend.load_tokenizer(sample(name))
    ids = tokenizer(TEXT)["input_ids"]
    assert ids == expected()[f"{name}.text_ids"].tolist()
    assert len(tokenizer) == 384
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT

    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=True)["input_ids"]
    end_of_turn = tokenizer.convert_tokens_to_ids("<end_of_turn>" if name == "gemma3" else "<|im_end|>")
    assert end_of_turn in chat
    assert {end_of_turn, tokenizer.eos_token_id} == set(load(sample(name)).generation_config.eos_token_id)


def test_a_tokenizer_follows_its_settings(tmp_path):
    def tokenizer(name, **settings):
        changes = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
        return qbackend.load_tokenizer(rewrite(name, tmp_path / "model.gguf", changes))

    pieces = tokenizer("qwen2", pre="smollm").backend_tokenizer.pre_tokenizer.pre_tokenize_str("a  12")
    assert [piece for piece, _ in pieces] == ["a", "ĠĠ", "1", "2"]
    assert tokenizer("qwen2").tokenize("e\u0301") == tokenizer("qwen2").tokenize("é")
    assert tokenizer("qwen2", pre="llama-bpe", merges=["Ġ t"]).tokenize(" the") == ["Ġthe"]
    assert tokenizer("llama").tokenize("the") == ["▁the"]
    assert "".join(tokenizer("llama", add_space_prefix=False).tokenize("the")) == "the"
    assert tokenizer("llama", add_bos_token=False, add_eos_token=True)("")["input_ids"] == [2]
    with pytest.raises(CheckpointError, match=r"'tokenizer.ggml.pre' = 'new', which splits text in an unknown way"):
        tokenizer("qwen2", pre="new")


def test_the_word_patterns_are_those_of_transformers():
    mapping = pytest.importorskip("transformers.integrations.gguf.gguf_tokenizer_mapping")
    if not hasattr(mapping, "GGUF_PRE_TOKENIZER_SPLITS"):
        pytest.skip("needs a newer transformers")
    for name in WORD_RULES.keys() - {"pixtral"}:  # for which transformers has Llama 3's, and llama.cpp has Tekken's
        assert WORD_RULES[name].pattern == mapping.GGUF_PRE_TOKENIZER_SPLITS.get(name), name


# The neighbouring libraries and the commands


def test_a_pipeline_generates_on_the_fused_step(device):
    model = load(sample("llama"), device=device)
    tokenizer = qbackend.load_tokenizer(sample("llama"))
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    [result] = pipeline("the value", max_new_tokens=4, do_sample=False, return_tensors=True)
    ids = torch.tensor([result["generated_token_ids"]])
    assert calls(model)["fused"] and not calls(model)["stock"]
    assert torch.equal(logits(model, ids, output_hidden_states=True)[0, -5:-1].argmax(-1), ids[0, -4:])


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_lora_adapter_acts_as_on_the_dense_model(name, device, tmp_path):
    peft = pytest.importorskip("peft")
    reference = load(write_dense(name, tmp_path / "dense.gguf"))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(reference, config)
    reference.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = peft.PeftModel.from_pretrained(load(sample(name), device=device), tmp_path / "adapter", is_trainable=True)

    ids = expected()["input_ids"]
    assert relative_error(logits(model.eval(), ids), logits(reference.eval(), ids, output_hidden_states=True)) < 1e-4
    assert error_against_original(model, name) > 0.1
    model(ids.to(device), labels=ids.to(device)).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0
    return json.loads(result.stdout)


def test_the_commands():
    options = sample("llama"), "--dtype", "float32"
    answer = command("run", *options, "--device", "cpu", "--prompt", "hi", "--max-new-tokens", 3)
    assert answer["tokens"] == 3
    assert "as stored" in answer["report"]["quant"]
    assert command("plan", *options, "--device", "cpu")["quant"] == answer["report"]["quant"]
    assert command("bench", *options, "--device", "cpu", "--prompt-tokens", 4, "--new-tokens", 4)
    assert command("compare", *options, "--devices", "cpu,cpu")["agree"]


def test_quantize_turns_a_16_bit_file_into_a_checkpoint_with_its_tokenizer(tmp_path):
    command("quantize", sample("mistral"), "--quant", "fp8", "--device", "cpu", "--dtype", "float32", "-o", tmp_path)
    ids = expected()["input_ids"]
    assert torch.equal(logits(load(tmp_path), ids), logits(load(sample("mistral"), "fp8"), ids))
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == expected()["mistral.text_ids"].tolist()
    )
