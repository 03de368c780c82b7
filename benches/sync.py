"""Under torchrun: a Megatron trainer at tp 2 feeds vLLM's layout at tp 2 over gloo, by mapc and in the usual way.

With 4 ranks the engine has processes of its own, and with 2 it shares those of the trainer.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mapc
import torch
import torch.distributed as dist
from trainer import measure

TP = 2
State = dict[str, Any]


def gathered(shards: State, config: dict[str, Any], trainers: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor whole and under Hugging Face's name, as exporters for Megatron make them."""
    for name, shard in shards.items():
        if shard.dim() == 1:
            yield name, shard
            continue
        parts = [torch.empty_like(shard) for _ in range(TP)]
        dist.all_gather(parts, shard, trainers)
        if "linear_qkv" in name:
            groups, head = config["num_key_value_heads"], config["hidden_size"] // config["num_attention_heads"]
            by_group = torch.cat(parts).view(groups, -1, shard.shape[1])
            pieces = by_group.split([by_group.shape[1] - 2 * head, head, head], 1)
            yield from ((name, piece.reshape(-1, shard.shape[1])) for piece in pieces)
        elif "linear_fc1" in name:
            yield from ((name, torch.cat(halves)) for halves in zip(*(part.chunk(2) for part in parts), strict=True))
        elif "linear_proj" in name or "linear_fc2" in name:
            yield name, torch.cat(parts, 1)
        else:
            yield name, torch.cat(parts)[: config["vocab_size"]]


def engines_views(target: State, config: dict[str, Any]) -> dict[str, tuple[Any, int | None]]:
    """For each whole tensor, in the order of `gathered`: where a worker's share goes, and the axis that is cut."""
    own_keys = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"] // TP
    views: dict[str, tuple[Any, int | None]] = {}

    def add(name: str, axis: int | None, view: Any = None) -> None:
        views[f"{name}.weight"] = target[f"{name}.weight"] if view is None else view, axis

    add("model.embed_tokens", 0)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        qkv, gate_up = target[f"{layer}.self_attn.qkv_proj.weight"], target[f"{layer}.mlp.gate_up_proj.weight"]
        add(f"{layer}.input_layernorm", None)
        for part, view in zip("qkv", qkv.split([len(qkv) - 2 * own_keys, own_keys, own_keys]), strict=True):
            add(f"{layer}.self_attn.{part}_proj", 0, view)
        add(f"{layer}.self_attn.o_proj", 1)
        add(f"{layer}.post_attention_layernorm", None)
        for part, view in zip(("gate", "up"), gate_up.chunk(2), strict=True):
            add(f"{layer}.mlp.{part}_proj", 0, view)
        add(f"{layer}.mlp.down_proj", 1)
    add("model.norm", None)
    add("lm_head", 0)
    return views


def in_models_order(shards: State) -> State:
    words = ["embedding", "input_layernorm", "qkv", "proj", "pre_mlp", "fc1", "fc2", "final", "output_layer"]

    def place(name: str) -> tuple[int, int, int]:
        kind = next(index for index, word in enumerate(words) if word in name)
        return (1, int(name.split(".")[2]), kind) if ".layers." in name else (2 * (kind > 0), 0, kind)

    return {name: shards[name] for name in sorted(shards, key=place)}


def loaded(plan: mapc.Plan, source: Path, rank: dict[str, int]) -> State:
    shapes = plan.shapes(rank)
    state = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items() if shape}
    plan.load(state, source, rank=rank)
    return state


def loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[8])


def main(source: Path, runs: int) -> None:
    dist.init_process_group("gloo")
    me, size, config = dist.get_rank(), dist.get_world_size(), json.loads((source / "config.json").read_text())
    rank, is_trainer, is_worker = {"tp": me % TP}, me < TP, me >= size - TP
    trainers, listeners = dist.new_group(range(TP)), dist.new_group(sorted({0, *range(size - TP, size)}))
    megatron = mapc.compile("megatron.llama", source, tp=TP, set={"transformer_impl": "local"})
    vllm = mapc.compile("vllm.llama", source, tp=TP)
    shards = in_models_order(loaded(megatron, source, rank)) if is_trainer else None
    target = loaded(vllm, source, rank) if is_worker else None
    named = engines_views(target, config) if target else {}
    views = list(named.values())
    sums = [view.view(torch.int16).sum() for view, _ in views]

    def take(view: Any, axis: int | None, whole: Any) -> None:
        view.copy_(whole if axis is None else whole.chunk(TP, axis)[me % TP])

    def gather_then_slice() -> None:
        if is_trainer:
            for index, (_, whole) in enumerate(gathered(shards, config, trainers)):
                if is_worker:
                    take(*views[index], whole)
                elif me == 0:
                    dist.broadcast(whole, 0, listeners)
            return
        for view, axis in views:
            whole = view.new_empty([length * (TP if at == axis else 1) for at, length in enumerate(view.shape)])
            dist.broadcast(whole, 0, listeners)
            take(view, axis, whole)

    reshard = mapc.Reshard(megatron, vllm, source=shards, source_rank=rank, target=target, target_rank=rank)
    buckets = mapc.Buckets(megatron, shards, rank=rank, receivers=range(size - TP, size), memory="512MiB")

    def buckets_then_slice() -> None:
        for bucket in buckets:
            for name, whole in bucket:
                take(*named[name], whole)

    ways: dict[str, Callable[[], object]] = {
        "`Reshard`": reshard.run,
        "`Buckets` in 512 MiB, then slice": buckets_then_slice,
        "gather each tensor, then slice": gather_then_slice,
    }
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in ways}
    for name, work in list(ways.items()) * runs:
        for view, _ in views:
            view.zero_()
        dist.barrier()
        before = loopback_bytes()
        results[name].append((*measure(work), (loopback_bytes() - before) / 1e9))
        if sums != [view.view(torch.int16).sum() for view, _ in views]:
            sys.exit(f"{name} has left other values than a load")
    summary = {}
    for name, each in results.items():
        seconds, memory, sent = zip(*each, strict=True)
        # The buffers that mapc keeps show only in its first run, and other traffic on loopback only adds.
        summary[name] = [statistics.median_low(seconds), max(memory), min(sent)]
    if me == 0:
        print(json.dumps(summary))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
