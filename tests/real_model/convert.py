# /// script
# dependencies = ["gguf==0.19.0", "huggingface-hub", "ml-dtypes", "safetensors"]
# ///
"""convert.py NAME FILE: fetch a Llama-style model from Hugging Face, and save it for llama.cpp.

llama.cpp's own converter needs PyTorch, which would take longer to install than the whole proof.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that the weights are in)
import numpy
from huggingface_hub import snapshot_download
from safetensors import safe_open


def describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = [token for token, _ in sorted(tokenizer["model"]["vocab"].items(), key=lambda e: e[1])]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def interleaved(weights, head_size):
    """Rotary embedding turns pairs of rows: here a half apart in each head, there adjacent."""
    rows = numpy.arange(len(weights)).reshape(-1, 2, head_size // 2)
    return weights[rows.transpose(0, 2, 1).ravel()]


def add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    with safe_open(folder / "model.safetensors", "numpy") as stored:
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            name = names.get_name(key, try_suffixes=[".weight"])
            weights = stored.get_tensor(key).astype(numpy.float32)
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                head_size = config["hidden_size"] // config["num_attention_heads"]
                weights = interleaved(weights, head_size)
            if weights.ndim == 1:
                writer.add_tensor(name, weights)
            else:
                writer.add_tensor(name, gguf.quantize(weights, eight_bits), raw_dtype=eight_bits)


def convert(name, file):
    download = file.with_suffix(".download")
    folder = Path(
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], local_dir=download)
    )
    config = json.loads((folder / "config.json").read_text())
    unfinished = file.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    describe(writer, config)
    add_vocabulary(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(file)
    shutil.rmtree(download)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
