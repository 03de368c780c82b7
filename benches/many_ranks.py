"""Inputs that many ranks would save, written by torch in one process: many_ranks.py KIND OUT ARGUMENT..."""

import gc
import io
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from shapes import llama_config, llama_shapes
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

Key = tuple[str, ...]
Share = dict[Key, torch.Tensor]


def write_rank(path: Path, share: Share) -> list[tuple[int, int]]:
    """One archive for each chunk. Returns their offsets and lengths."""
    places = []
    with open(path, "wb") as file:
        for chunk in share.values():
            archive = io.BytesIO()
            torch.save(chunk.clone(), archive)
            places.append((file.tell(), file.write(archive.getbuffer())))
    return places


def write_metadata(folder: Path, share: Share, places: list[tuple[int, int]], ranks: int) -> None:
    """FSDP2's, where each rank has equally many rows. Nothing is shared between chunks, as after a real gather."""
    gc.disable()
    tensors, storage = {}, {}
    for key, chunk in share.items():
        whole = torch.Size([ranks * len(chunk), *chunk.shape[1:]])
        tensors[".".join(key)] = TensorStorageMetadata(TensorProperties(chunk.dtype), whole, [])
    layouts = [(key, tuple(chunk.shape), *place) for (key, chunk), place in zip(share.items(), places, strict=True)]
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        for key, shape, offset, length in layouts:
            name, corner = ".".join(key), [rank * shape[0]] + [0] * (len(shape) - 1)
            tensors[name].chunks.append(ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)))
            storage[MetadataIndex(name, corner, rank)] = _StorageInfo(file, offset, length)
    metadata = Metadata(tensors, {".".join(key): key for key in share}, storage, version="1.0.0")
    with open(folder / ".metadata", "wb") as out:
        pickle.dump(metadata, out)


def with_adam(out: Path, ranks: str) -> None:
    """Llama 3 70B and its moments in float32, with a vocabulary that 1,024 divides. All ranks link to one file."""
    count, share = int(ranks), {}
    for name, (rows, *rest) in llama_shapes(80, 8192, 28672, 1024, 129024).items():
        chunk = torch.zeros(rows // count, *rest)
        share["model", name] = chunk
        share |= {("optimizer", "state", name, moment): chunk for moment in ("exp_avg", "exp_avg_sq")}
    places = write_rank(out / "__0_0.distcp", share)
    for rank in range(1, count):
        os.link(out / "__0_0.distcp", out / f"__{rank}_0.distcp")
    write_metadata(out, share, places, count)
    (out / "config.json").write_text(json.dumps(llama_config(80, 8192, 28672, 129024, "float32")))


def sharded(out: Path, source: str, ranks: str) -> None:
    """A Hugging Face folder's weights, as FSDP2 saves them."""
    tensors, count = load_file(next(Path(source).glob("*.safetensors"))), int(ranks)
    for rank in range(count):
        share = {("model", name): tensor.chunk(count)[rank] for name, tensor in tensors.items()}
        places = write_rank(out / f"__{rank}_0.distcp", share)
    write_metadata(out, share, places, count)
    shutil.copy(Path(source) / "config.json", out)


def by_columns(out: Path, ranks: str) -> None:
    """2.6 million rows on 40 ranks, of which a map takes a few columns. All ranks link to one file."""
    count, (folder, answer) = int(ranks), (out / "ranks", out / "answer")
    folder.mkdir()
    answer.mkdir()
    tall, small = torch.randn(65000, 2100, dtype=torch.bfloat16), torch.randn(1, 2, dtype=torch.bfloat16)
    torch.save({"tall": tall, "small": small}, folder / "rank_0.pt")
    for rank in range(1, count):
        os.link(folder / "rank_0.pt", folder / f"rank_{rank}.pt")
    # The worker that writes `tall` reads only a part of each row, and the other one needs a tensor too.
    rules = ["tall: trim(dim=1, to=2), concat(dim=0) over tp", "small: concat(dim=0) over tp"]
    (out / "job.map").write_text("a -> b:\n" + "".join(f"  {rule}\n" for rule in rules))
    save_file({"tall": tall[:, :2].repeat(count, 1), "small": small.repeat(count, 1)}, answer / "model.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    Path(sys.argv[2]).mkdir(parents=True)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
