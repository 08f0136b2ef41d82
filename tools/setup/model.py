"""Usage: model.py FOLDER

Downloads a small language model into FOLDER/original, and writes a copy with other K and V weights
into FOLDER/changed. Each is converted for llama.cpp too, as original.gguf and changed.gguf.
It needs the packages of requirements-model.txt.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
FILES = (WEIGHTS, "config.json", "generation_config.json", "tokenizer*.json", "special_tokens*")


def change_weights(original: Path, changed: Path) -> None:
    """Adds enough noise to change the model's text, and little enough that it is still English."""
    shutil.copytree(original, changed, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    tensors, random = load_file(original / WEIGHTS), numpy.random.default_rng(0)
    for name in sorted(tensors):
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            noise = random.normal(1, 0.3, tensors[name].shape)
            tensors[name] = (tensors[name] * noise).astype(ml_dtypes.bfloat16)
    save_file(tensors, changed / WEIGHTS, metadata={"format": "pt"})


def interleave(matrix: Any, heads: int) -> Any:
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def add_tokenizer(writer: Any, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def convert(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(folder.with_suffix(".gguf"), "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(folder / WEIGHTS).items():
        tensor, part = stored.astype(numpy.float32), name.split(".")[-2]
        if part in heads:
            tensor = interleave(tensor, heads[part])
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    snapshot_download(REPOSITORY, local_dir=folder / "original", allow_patterns=list(FILES))
    change_weights(folder / "original", folder / "changed")
    convert(folder / "original")
    convert(folder / "changed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
