"""Checkpoints of the largest models as sparse files: all of their headers, and none of their data."""

import io
import json
import math
import struct
import sys
import zlib
from collections import OrderedDict
from pathlib import Path

from big_checkpoint import REBUILD, SIZE, Call, Pickler, Storage
from shapes import llama_shapes


def mixture_of_experts(folder: Path, layers: int) -> None:
    """DeepSeek-V3's widths in Qwen3-MoE's layout. 78 layers make 61,000 tensors and 1.8 TB."""
    shapes, index = list(llama_shapes(layers, 7168, 2048, 1024, 129280, experts=256).items()), {}
    for first in range(0, len(shapes), 160):
        header, end, name = {}, 0, f"model-{first // 160 + 1:05}.safetensors"
        for key, shape in shapes[first : first + 160]:
            header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
            index[key] = name
        text = json.dumps(header).encode()
        with open(folder / name, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = dict(
        model_type="qwen3_moe",
        hidden_size=7168,
        num_hidden_layers=layers,
        num_attention_heads=56,
        num_key_value_heads=8,
    )
    config |= dict(
        intermediate_size=18432, moe_intermediate_size=2048, num_experts=256, vocab_size=129280, head_dim=128
    )
    (folder / "config.json").write_text(json.dumps(config))


def sparse_archive(path: Path, pickled: bytes, storage_bytes: int) -> None:
    directory = b""
    with open(path, "wb") as file:
        for name, data, size in [
            (b"a/data.pkl", pickled, len(pickled)),
            (b"a/version", b"3\n", 2),
            (b"a/data/0", b"", storage_bytes),
        ]:
            fields = struct.pack("<5H3I2H", 20, 0, 0, 0, 33, zlib.crc32(data), size, size, len(name), 0)
            directory += b"PK\1\2\x14\0" + fields + struct.pack("<3H2I", 0, 0, 0, 0, file.tell()) + name
            file.write(b"PK\3\4" + fields + name + data)
            file.seek(size - len(data), 1)
        file.write(directory + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 3, 3, len(directory), file.tell(), 0))


def dumps(value: object) -> bytes:
    out = io.BytesIO()
    Pickler(out, protocol=2).dump(value)
    return out.getvalue()


def zero3(folder: Path, ranks: int) -> None:
    """Llama 3 405B, with the 16-bit storage that `big_checkpoint` can name."""
    shapes = llama_shapes(126, 16384, 53248, 1024, 128256)
    share = sum(-(-math.prod(shape) // ranks) for shape in shapes.values())
    module = OrderedDict((name, Call(REBUILD, Storage("0", 0), 0, (0,), (1,), False, OrderedDict())) for name in shapes)
    sizes = [OrderedDict((name, Call(SIZE, shape)) for name, shape in shapes.items())]
    model = dumps(
        dict(module=module, param_shapes=sizes, shared_params={}, global_steps=1, dp_world_size=ranks, mp_world_size=1)
    )
    flat = Call(REBUILD, Storage("0", share), 0, (share,), (1,), False, OrderedDict())
    optimizer = dumps({"optimizer_state_dict": dict(zero_stage=3, partition_count=ranks, fp32_flat_groups=[flat])})
    for rank in range(ranks):
        sparse_archive(folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", model, 0)
        sparse_archive(folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", optimizer, 2 * share)
    config = dict(
        model_type="llama", hidden_size=16384, num_hidden_layers=126, num_attention_heads=128, num_key_value_heads=8
    )
    (folder / "config.json").write_text(json.dumps(config | dict(intermediate_size=53248, vocab_size=128256)))


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    {"experts": mixture_of_experts, "zero3": zero3}[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
