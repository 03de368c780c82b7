"""A trainer's rank, and checks of small maps' outputs, all without torch: with_numpy.py FUNCTION ARGUMENT..."""

import json
import resource
import struct
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def weights(folder: str) -> Arrays:
    """The float16 tensors of a folder's safetensors files, mapped and not read."""
    arrays = {}
    for path in Path(folder).glob("*.safetensors"):
        data = np.asarray(np.memmap(path, np.uint8, "r"))
        start = 8 + struct.unpack("<Q", data[:8])[0]
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if entry.get("dtype") == "F16":
                first, last = entry["data_offsets"]
                arrays[name] = data[start + first : start + last].view(np.float16).reshape(entry["shape"])
    return arrays


def same(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one.view(np.uint16), other.view(np.uint16))


def check_rules(source: str, out: str) -> None:
    got, given = weights(out), weights(source)
    assert len(got) == len(given) and all(same(got[f"b{name[1:]}"], array.T) for name, array in given.items())


def check_stack(source: str, out: str) -> None:
    got, given = weights(out)["w"], weights(source)
    assert len(got) == len(given) and all(same(array, given[f"w.{n}"]) for n, array in enumerate(got))


def check_unstack(source: str, out: str) -> None:
    got, given = weights(out), weights(source)["w"]
    assert len(got) == given.shape[-1]
    for n, rows in enumerate(given):
        assert same(np.stack([got[f"w.{expert}"][n] for expert in range(len(got))], -1), rows)


def load(name: str, config: str, source: str, rank: dict[str, int], **options: Any) -> tuple[Any, Arrays]:
    """Compiles and loads, and prints the figures. The clock stops while the tensors are made."""
    import mapc

    began = time.perf_counter()
    plan = mapc.compile(name, Path(config) / "config.json", **options)
    shapes = plan.shapes(rank)
    seconds = time.perf_counter() - began
    arrays = {key: np.full(shape, np.nan, "f4" if key.endswith("_bias") else "f2") for key, shape in shapes.items()}
    began = time.perf_counter()
    plan.load(arrays, source, rank=rank)
    seconds += time.perf_counter() - began
    peak, share = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, sum(a.nbytes for a in arrays.values())
    print(f"figures: {json.dumps({'seconds': seconds, 'rss_mib': peak, 'share_bytes': share})}")
    assert "torch" not in sys.modules
    assert not any(np.isnan(array).any() for array in arrays.values()), "a tensor was not filled"
    return plan, arrays


def load_kimi(source: str, plan_file: str | None = None) -> None:
    """The sixth stage has layers 19 to 22, and the eighth expert rank has 24 experts from the 168th."""
    stages = dict(decoder_first_pipeline_num_layers=3, decoder_last_pipeline_num_layers=2)
    rank = dict(tp=3, pp=5, ep=7)
    plan, arrays = load("megatron.kimi_k2", source, source, rank, tp=8, pp=16, ep=16, set=stages)
    given = weights(source)
    for layer in range(4):
        for expert in range(24):
            whole = given[f"model.layers.{19 + layer}.mlp.experts.{168 + expert}.down_proj.weight"]
            got = arrays[f"decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.weight"]
            assert same(got, np.split(whole, 8, axis=1)[3]), (layer, expert)
    if plan_file:
        plan.write(plan_file)
        assert plan.read(plan_file).shapes(rank) == plan.shapes(rank)


def load_llama(source: str, local: str) -> None:
    """`local` has the same files as `source`."""
    plan, arrays = load("megatron.llama", local, source, {"tp": 3}, tp=8)
    wanted = {name: np.zeros_like(array) for name, array in arrays.items()}
    plan.load(wanted, local, rank={"tp": 3})
    assert all(same(arrays[name], array) for name, array in wanted.items())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
