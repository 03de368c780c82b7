"""Megatron-Bridge's import on the CPU, and the check of mapc's output against it: with_bridge.py FUNCTION FOLDER...

It runs in the environment `megatron`, and does not use mapc.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

sys.path.append(str(Path(__file__).parents[1] / "tests/megatron_cases"))


def tokenizer(model: Path) -> None:
    """The import saves the model's tokenizer, so there has to be one."""
    import tokenizers
    import transformers

    size = json.loads((model / "config.json").read_text())["vocab_size"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(model)


def convert(model: Path, out: Path) -> None:
    """Prints the seconds after the imports."""
    from without_gpu import OnCpu, import_megatron, replace_gpu

    import_megatron()
    replace_gpu()
    from megatron.bridge import AutoBridge
    from megatron.bridge.models.conversion import quantization_utils
    from megatron.core import parallel_state

    # `OnCpu` would slow each of the many small operations in this function, which needs no GPU.
    dequantize = quantization_utils.dequantize_fp8_blockwise

    def unwatched(*arguments: object, **options: object) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            return dequantize(*arguments, **options)

    quantization_utils.dequantize_fp8_blockwise = unwatched
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK="0", WORLD_SIZE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    with tempfile.TemporaryDirectory() as meeting:
        dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        began = time.perf_counter()
        with OnCpu():
            AutoBridge.import_ckpt(str(model), out)
        print(f"\nfigures: {json.dumps({'seconds': time.perf_counter() - began})}", flush=True)
        dist.destroy_process_group()


class Saved:
    """The tensors of a `torch_dist` checkpoint, which torch reads one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = next(folder.rglob(".metadata")).parent
        entries = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        self.tensors = {name: entry for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}

    def read(self, name: str) -> torch.Tensor:
        state = {name: torch.empty(self.tensors[name].size, dtype=self.tensors[name].properties.dtype)}
        dcp.load(state, checkpoint_id=self.folder, no_dist=True)
        return state[name]


def identical(ours: Path, theirs: Path) -> None:
    got, wanted = Saved(ours), Saved(theirs)
    assert wanted.tensors and got.tensors.keys() == wanted.tensors.keys(), got.tensors.keys() ^ wanted.tensors.keys()
    for name in wanted.tensors:
        one, other = got.read(name), wanted.read(name)
        assert one.dtype == other.dtype and torch.equal(one, other), name


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
