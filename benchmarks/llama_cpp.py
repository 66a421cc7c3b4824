"""llama.cpp as a CPU peer: a config's shape with random weights and a bfloat16 head. Needs the `gguf` package.

Build it with GGML_NATIVE=ON. Packaged builds can decode several times slower, and are no fair peer.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch


def _write_gguf(config: dict[str, int], path: Path) -> None:
    import gguf

    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    vocabulary = config["vocab_size"]
    writer = gguf.GGUFWriter(path, "llama")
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
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    kv_shape = hidden // heads * kv_heads, hidden
    block = {
        "attn_norm": (hidden,),
        "attn_q": (hidden, hidden),
        "attn_k": kv_shape,
        "attn_v": kv_shape,
        "attn_output": (hidden, hidden),
        "ffn_norm": (hidden,),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }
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


class Model:
    """A quantized GGUF file in a temporary folder. `programs` is the folder of llama.cpp's executables."""

    def __init__(self, programs: Path, config: Path, kind: str) -> None:
        self._programs = programs
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "quantized.gguf")
        dense = Path(self._folder.name, "dense.gguf")
        _write_gguf(json.loads(config.read_text()), dense)
        bf16_head = "--token-embedding-type", "bf16", "--output-tensor-type", "bf16"
        self._run("llama-quantize", "--pure", *bf16_head, dense, self._file, kind)
        dense.unlink()

    def _run(self, program: str, *arguments: object) -> bytes:
        return subprocess.run([self._programs / program, *map(str, arguments)], check=True, capture_output=True).stdout

    def rates(self, prompt: int, new: int, repeats: int) -> list[float]:
        """Tokens a second of prefill, and of decoding after it."""
        prefill = self._bench("-r", repeats, "-p", prompt, "-n", 0)
        decode = self._bench("-r", repeats, "-p", 0, "-n", new, "-d", prompt)
        return [prefill, decode]

    def _bench(self, *arguments: object) -> float:
        output = self._run("llama-bench", "-m", self._file, "-t", torch.get_num_threads(), "-o", "json", *arguments)
        return float(np.median(json.loads(output)[0]["samples_ts"]))
