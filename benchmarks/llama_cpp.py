"""llama.cpp as a peer, on a GGUF file or on a config's shape with random weights.

Build it with GGML_NATIVE=ON. Packaged builds can decode several times slower, and are no fair peer.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

BF16_HEAD = ("--pure", "--token-embedding-type", "bf16", "--output-tensor-type", "bf16")


def _write_gguf(config: dict[str, int], path: Path) -> None:
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    vocabulary = config["vocab_size"]
    head_size = config.get("head_dim", hidden // heads)
    num_experts = config.get("num_experts")
    writer = gguf.GGUFWriter(path, "qwen3moe" if num_experts else "llama")
    settings = {
        "context_length": 8192,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "block_count": layers,
        "head_count": heads,
        "head_count_kv": kv_heads,
        "layer_norm_rms_eps": 1e-5,
        "vocab_size": vocabulary,
        "tokenizer_model": "none",
    }
    if num_experts:
        settings |= {"key_length": head_size, "value_length": head_size, "expert_count": num_experts}
        settings["expert_used_count"] = config["num_experts_per_tok"]
        settings["expert_feed_forward_length"] = config["moe_intermediate_size"]
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    kv_shape = head_size * kv_heads, hidden
    block = {
        "attn_norm": (hidden,),
        "attn_q": (head_size * heads, hidden),
        "attn_k": kv_shape,
        "attn_v": kv_shape,
        "attn_output": (hidden, head_size * heads),
        "ffn_norm": (hidden,),
    }
    if num_experts:
        block |= {"attn_q_norm": (head_size,), "attn_k_norm": (head_size,), "ffn_gate_inp": (num_experts, hidden)}
        inner = config["moe_intermediate_size"]
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            # Already in 4 bits, since a large model's dense experts would fill a disk.
            expert = gguf.quantize((torch.randn(shape) * 0.02).numpy(), gguf.GGMLQuantizationType.Q4_0)
            stack = np.stack([expert] * num_experts)
            for layer in range(layers):
                writer.add_tensor(
                    f"blk.{layer}.ffn_{name}_exps.weight", stack, raw_dtype=gguf.GGMLQuantizationType.Q4_0
                )
    else:
        block |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = vocabulary, hidden
    for name, shape in shapes.items():
        values = np.ones(shape, np.float32) if len(shape) == 1 else (torch.randn(shape) * 0.02).half().numpy()
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class File:
    """A GGUF file as llama.cpp runs it. `programs` has llama.cpp's executables."""

    def __init__(self, programs: Path, file: Path) -> None:
        self._programs = programs
        self.file = file

    def _run(self, program: str, *arguments: object) -> bytes:
        return subprocess.run([self._programs / program, *map(str, arguments)], check=True, capture_output=True).stdout

    def rates(self, prompt: int, new: int, repeats: int, *options: object) -> list[float]:
        """Tokens a second of prefill, and of decoding after it. `options` are for llama-bench."""
        prefill = self._bench("-r", repeats, "-p", prompt, "-n", 0, *options)
        decode = self._bench("-r", repeats, "-p", 0, "-n", new, "-d", prompt, *options)
        return [prefill, decode]

    def _bench(self, *arguments: object) -> float:
        output = self._run("llama-bench", "-m", self.file, "-t", torch.get_num_threads(), "-o", "json", *arguments)
        return float(np.median(json.loads(output)[0]["samples_ts"]))

    def perplexity(self, text: Path, length: int, count: int) -> float:
        """Over the second half of each of the text's first `count` runs of `length` tokens."""
        sizes = "-c", length, "-b", length, "--chunks", count
        options = "-t", torch.get_num_threads(), "--no-escape", "--no-warmup"
        output = self._run("llama-perplexity", "-m", self.file, "-f", text, *sizes, *options)
        return float(re.findall(rb"\[\d+\]([\d.]+),", output)[-1])


class Model(File):
    """A quantized GGUF file, which is temporary unless a `folder` keeps it.

    With `bf16_head`, every layer has the type `kind`. Otherwise llama.cpp mixes types as it does by default.
    """

    def __init__(
        self, programs: Path, config: Path, kind: str, folder: Path | None = None, bf16_head: bool = True
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        folder = folder or Path(self._temporary.name)
        super().__init__(programs, folder / f"{config.stem}-{kind}{'-bf16-head' if bf16_head else ''}.gguf")
        if self.file.exists():
            return
        dense = Path(self._temporary.name, "dense.gguf")
        _write_gguf(json.loads(config.read_text()), dense)
        self._run("llama-quantize", *(BF16_HEAD if bf16_head else ()), dense, self.file, kind)
        dense.unlink()
