"""Download a Llama or BERT model, and write it in llama.cpp's format: `to_gguf.py MODEL FILE`.

It runs in the cache's own environment. llama.cpp's converter is not in its conda package.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

model, target = sys.argv[1:]


def fetch(name):
    return Path(hf_hub_download(model, name))


config, tokenizer, special = (
    json.loads(fetch(f"{name}.json").read_bytes())
    for name in ("config", "tokenizer", "tokenizer_config")
)
kind, heads = config["model_type"], config["num_attention_heads"]
ranks = "BertForSequenceClassification" in config["architectures"]
# A reranker scores a pair with these two layers, which llama.cpp knows by other names.
head = {"pooler.dense": "cls", "classifier": "cls.output"} if ranks else {}
ids = tokenizer["model"]["vocab"]
tokens = sorted(ids, key=ids.get)
control = {token["content"] for token in tokenizer["added_tokens"]}

out = gguf.GGUFWriter(target, kind)
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_block_count(config["num_hidden_layers"])
out.add_head_count(heads)
out.add_token_types(
    [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
)
if kind == "llama":
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(special["chat_template"])
else:
    out.add_layer_norm_eps(config["layer_norm_eps"])
    out.add_causal_attention(False)
    out.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    out.add_token_type_count(config["type_vocab_size"])
    out.add_tokenizer_model("bert")
    # WordPiece marks the pieces that go on with a word, and llama.cpp those that begin one.
    out.add_token_list(
        [t if t in control else t[2:] if t.startswith("##") else f"▁{t}" for t in tokens]
    )

architecture = gguf.MODEL_ARCH[kind.upper()]
names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
for name, tensor in load_file(fetch("model.safetensors")).items():
    name = name.removeprefix("bert.")
    layer, _, part = name.rpartition(".")
    if layer in head:
        out.add_tensor(f"{head[layer]}.{part}", tensor.astype("float32"))
        continue
    if name.startswith("pooler.") or name.endswith("position_ids"):
        continue
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # The two libraries pair up the dimensions of a rotary embedding differently.
        half = config["hidden_size"] // heads // 2
        tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    out.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.astype("float32"))

out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
