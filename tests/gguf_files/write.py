"""Writes the files in this folder with llama.cpp's own tools. It needs `sentencepiece`.

python tests/gguf_files/write.py LLAMA_CPP_SOURCE LLAMA_CPP_PROGRAMS
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
VOCABULARY = 384
TEXT = "the  value of\n\n  12345 café, it's the   object's name 🙂"
TEMPLATE = "{% for m in messages %}START{{ m.role }}\n{{ m.content }}END\n{% endfor %}STARTassistant\n"
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-3,
    "pad_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 3e3, "factor": 8.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
MIXED_TYPES = {
    "0.attn_q": "q4_k", "0.attn_k": "q5_1", "0.attn_v": "q8_0", "0.attn_output": "q4_0", "0.ffn_gate": "iq4_nl",
    "0.ffn_up": "iq4_xs", "0.ffn_down": "q5_k", "1.attn_q": "q5_0", "1.attn_k": "q4_1", "1.attn_v": "f16",
    "1.attn_output": "mxfp4", "1.ffn_gate": "q2_k", "1.ffn_up": "q3_k", "1.ffn_down": "iq3_s",
}  # fmt: skip


def build(name, **changes):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**SHAPE | changes))


def mistral_with_vision():
    text = SHAPE | {"model_type": "mistral", "sliding_window": None}
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision | {"num_attention_heads": 2}, image_token_index=VOCABULARY
    )
    return transformers.Mistral3ForConditionalGeneration(config)


def cases():
    """Each file's name, its original model, its type, and the converter's options."""
    rope = LLAMA3 | {"original_max_position_embeddings": 8192}
    yield "llama", build("LlamaForCausalLM", rope_parameters=rope, tie_word_embeddings=True), "q8_0", []
    rope = LLAMA3 | {"original_max_position_embeddings": 32}
    model = build("LlamaForCausalLM", rope_parameters=rope, attention_bias=True, mlp_bias=True)
    yield "llama-joined", model, "q8_0", ["--fuse-qkv"]
    yield "mistral", build("MistralForCausalLM", tie_word_embeddings=True), "f16", []
    yield "mixtral", build("MixtralForCausalLM", num_local_experts=4, intermediate_size=32), "q8_0", []
    yield "mistral3", mistral_with_vision(), "bf16", []
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
    yield "ministral3", build("Ministral3ForCausalLM", rope_parameters=rope), "q8_0", []
    yield "qwen2", build("Qwen2ForCausalLM", head_dim=8, rope_parameters=YARN | {"beta_fast": 4.0}), "q8_0", []
    yield "qwen3", build("Qwen3ForCausalLM", tie_word_embeddings=True), "q8_0", []
    yield "qwen3moe", build("Qwen3MoeForCausalLM", norm_topk_prob=True, **EXPERTS), "q8_0", []
    yield "qwen35", build("Qwen3_5ForCausalLM", **DELTA_NET), "q8_0", []
    model = build("Qwen3_5MoeForCausalLM", shared_expert_intermediate_size=64, **DELTA_NET, **EXPERTS)
    yield "qwen35moe", model, "q8_0", ["--no-mtp", "--fuse-gate-up-exps"]
    gemma = {"query_pre_attn_scalar": 16, "sliding_window": 8, "final_logit_softcapping": 3.0}
    gemma |= {"bos_token_id": 1, "eos_token_id": 2}
    yield "gemma3", build("Gemma3ForCausalLM", num_hidden_layers=6, rope_parameters=GEMMA_ROPE, **gemma), "q8_0", []
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 1}
    yield "mixed", build("LlamaForCausalLM", **wide), "q4_k", []


def fill(model):
    """Give the model random weights that Q8_0 and 16-bit floats hold exactly, so that converting loses nothing."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "conv1d" in name:
            parameter.copy_(torch.randn_like(parameter) * 0.3 + ("norm" in name))
            continue
        codes = (torch.randn_like(parameter) * 30).round().clamp(-127, 127)
        codes[..., ::16] = 127 * torch.randn_like(codes[..., ::16]).sign()  # which fixes each block's scale
        exponents = torch.randint(9, 11, (*parameter.shape[:-1], 1)) + (parameter.shape[-1] > 128)
        parameter.copy_(codes * 0.5**exponents)


def write_sentencepiece(folder, corpus, is_gemma):
    start, end = ("<start_of_turn>", "<end_of_turn>") if is_gemma else ("<|im_start|>", "<|im_end|>")
    whitespace = ["▁▁", "\n\n"] if is_gemma else []
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_prefix=folder / "tokenizer", vocab_size=VOCABULARY, model_type="bpe",
        byte_fallback=True, control_symbols=[start, end], add_dummy_prefix=not is_gemma, minloglevel=2,
        normalization_rule_name="identity", remove_extra_whitespaces=False, character_coverage=0.99,
        user_defined_symbols=whitespace,
    )  # fmt: skip
    template = TEMPLATE.replace("START", start).replace("END", end)
    processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    added = {processor.piece_to_id(piece): {"content": piece} for piece in whitespace}
    config = {"chat_template": template, "add_bos_token": True, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return processor.encode(TEXT, add_bos=True)


def write_byte_level(folder, corpus):
    special = ["<|im_start|>", "<|im_end|>"]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        corpus, VOCABULARY - 8, new_special_tokens=special
    )
    tokenizer.chat_template = TEMPLATE.replace("START", special[0]).replace("END", special[1])
    tokenizer.save_pretrained(folder)
    return tokenizer.encode(TEXT)


def add_prediction_layer(folder):
    """Qwen3.5's checkpoints have a multi-token-prediction layer, which transformers does not build."""
    tensors = load_file(folder / "model.safetensors")
    layer = {key.partition("layers.1.")[2]: value.clone() for key, value in tensors.items() if "layers.1." in key}
    tensors |= {f"mtp.layers.0.{key}": value for key, value in layer.items()}
    tensors |= {
        f"mtp.{norm}.weight": torch.ones(32) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    save_file(tensors | {"mtp.fc.weight": torch.ones(32, 64)}, folder / "model.safetensors")


def quantize_options(name):
    if name != "mixed":
        return ["--pure"]
    options = ["--token-embedding-type", "q4_k", "--output-tensor-type", "q6_k"]
    for tensor, kind in MIXED_TYPES.items():
        options += ["--tensor-type", f"{tensor}={kind}"]
    return options


@torch.no_grad()
def main(source, programs):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion.base
    import convert_hf_to_gguf

    # The converter recognizes only published vocabularies.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"

    def run(program, *arguments):
        subprocess.run([programs / program, *map(str, arguments)], check=True, capture_output=True)

    torch.manual_seed(0)
    corpus = topics["types"].splitlines()
    ids = torch.randint(VOCABULARY, (1, 64))
    expected = {"input_ids": ids}
    for name, model, kind, options in cases():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            fill(model)
            model.save_pretrained(folder)
            if name == "qwen35":
                add_prediction_layer(folder)
            if name.startswith("qwen"):
                text_ids = write_byte_level(folder, corpus)
            else:
                text_ids = write_sentencepiece(folder, corpus, is_gemma=name == "gemma3")
            dense = folder / "dense.gguf"
            sys.argv = [
                "convert",
                temporary,
                "--outfile",
                str(dense),
                "--outtype",
                "f32",
                "--model-name",
                name,
                *options,
            ]
            convert_hf_to_gguf.main()
            path = HERE / f"{name}.gguf"
            run("llama-quantize", *quantize_options(name), dense, path, kind, 1)
        if name == "mixed":  # it was rounded, so the oracle is the `gguf` package's dequantization
            model = transformers.AutoModelForCausalLM.from_pretrained(HERE, gguf_file=path.name, dtype=torch.float32)
        expected[f"{name}.logits"] = model.eval()(ids).logits[0, 7::8].contiguous()
        expected[f"{name}.text_ids"] = torch.tensor(text_ids)
    run("llama-gguf-split", "--split-max-tensors", 12, "--no-tensor-first-split", HERE / "qwen3.gguf", HERE / "split")
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
