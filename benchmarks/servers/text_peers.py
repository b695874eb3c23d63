"""MiniLM in other runtimes and servers, all in float32."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from safetensors.numpy import load_file

Batch = dict[str, np.ndarray]
#: Returns the tokens' vectors. One thread calls it at a time.
Infer = Callable[[Batch], np.ndarray]

_GGUF_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "encoder.layer": "blk",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


def runtimes(folder: Path, scratch: Path, cores: int) -> Iterator[tuple[str, list[Infer]]]:
    """Each runtime with one call on all cores, and with a call on each core."""
    import onnxruntime
    import openvino
    import torch
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    published, fused = folder / "onnx/model.onnx", scratch / "fused.onnx"
    optimize_model(str(published), "bert", 12, 384, opt_level=0).save_model_to_file(str(fused))
    ones = torch.ones(2, 8, dtype=torch.long)
    example = {"input_ids": ones, "attention_mask": ones.tril(3), "token_type_ids": ones * 0}
    converted = openvino.convert_model(AutoModel.from_pretrained(folder), example_input=example)

    def in_session(session: Any) -> Infer:
        return lambda batch: session.run(None, batch)[0]

    def in_request(request: Any) -> Infer:
        return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0]

    for streams in sorted({1, cores}):
        for name, file in {"as published": published, "fused": fused}.items():
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = cores // streams
            session = onnxruntime.InferenceSession(file, options)
            yield f"ONNX Runtime, {name}, {streams} at once", [in_session(session)] * streams
        for name, model in {"from ONNX": published, "from torch": converted}.items():
            settings = {
                "INFERENCE_PRECISION_HINT": "f32",
                "INFERENCE_NUM_THREADS": cores,
                "NUM_STREAMS": streams,
                "ENABLE_HYPER_THREADING": True,
            }
            compiled = openvino.Core().compile_model(model, "CPU", settings)
            requests = [in_request(compiled.create_infer_request()) for _ in range(streams)]
            yield f"OpenVINO, {name}, {streams} at once", requests


def write_gguf(folder: Path, path: Path) -> None:
    """Writes a BERT with mean pooling for llama.cpp."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    # llama.cpp marks the start of a word, where BERT marks its continuation.
    words = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list(
        [w if w[0] + w[-1] == "[]" else w[2:] if w.startswith("##") else "▁" + w for w in words]
    )
    for name, weight in load_file(folder / "model.safetensors").items():
        if weight.dtype == np.float32 and not name.startswith("pooler"):
            for theirs, own in _GGUF_NAMES.items():
                name = name.replace(theirs, own)
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_commands(program: str, gguf: Path, cores: int) -> Iterator[tuple[str, list[object]]]:
    """Each lacks the port at its end."""
    for slots, tokens, flash in [
        (1, 512, "on"),
        (1, 512, "off"),
        (4, 512, "off"),
        (32, 2048, "on"),
    ]:
        settings = f"-np {slots} -c {512 * slots} -b {tokens} -ub {tokens} -fa {flash}"
        fixed = f"--embeddings --offline --cache-ram 0 -t {cores} --host 127.0.0.1 --port"
        yield f"llama.cpp {settings}", [program, "-m", gguf, *settings.split(), *fixed.split()]


def infinity_commands(
    program: str, source: Path, folder: Path
) -> Iterator[tuple[str, list[object]]]:
    """Each lacks the port at its end. ``folder`` becomes a copy of the model's."""
    shutil.copytree(source, folder)
    # Its ONNX engine finds the file only in the current folder.
    (folder / "onnx/model.onnx").rename(folder / "model.onnx")
    for engine, batch in [("torch", 8), ("optimum", 2), ("optimum", 8)]:
        settings = f"--engine {engine} --batch-size {batch}"
        fixed = (
            "--served-model-name m --device cpu --dtype float32 --pooling-method mean "
            "--no-bettertransformer --no-model-warmup --log-level error --url-prefix /v1 "
            "--host 127.0.0.1 --port"
        )
        quiet = [
            "/usr/bin/env",
            f"--chdir={folder}",
            "DO_NOT_TRACK=1",
            "INFINITY_ANONYMOUS_USAGE_STATS=0",
            "HF_HUB_OFFLINE=1",
        ]
        command = [*quiet, program, "v2", "--model-id", ".", *settings.split(), *fixed.split()]
        yield f"Infinity {settings}", [*command]
