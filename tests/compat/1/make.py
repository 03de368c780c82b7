"""Made the plans, the names and `built-in-save` in this folder, with the package of the release. It is not a test."""

import re
import sys
from pathlib import Path

import mapc
import torch

HERE = Path(__file__).parent
CORPUS = HERE.parents[1] / "corpus"
LOCAL = {"transformer_impl": "local", "make_vocab_size_divisible_by": 32}
# Each plan is named after the corpus case that it is for.
PLANS = {
    "collie-llama-tp2-pp2": ("collie.llama", dict(tp=2, pp=2)),
    "colossalai-gpt2-tp2": ("colossalai.gpt2", dict(tp=2)),
    "megatron-llama-tp2-pp2": ("megatron.llama", dict(tp=2, pp=2, set=LOCAL)),
    "megatron-qwen3moe-ep2": ("megatron.qwen3_moe", dict(ep=2, set=LOCAL)),
    "meta-llama-tp2": ("meta.llama", dict(tp=2)),
}
for case, (name, options) in PLANS.items():
    mapc.compile(name, CORPUS / case / "expected", **options).write(HERE / "plans" / f"{case}.plan")

# The tensors are Megatron's own, so the case's answer is the save's too.
case = "megatron-llama-tp2-pp2"
plan = mapc.Plan.read(HERE / "plans" / f"{case}.plan")
for tp in range(2):
    for pp in range(2):
        path = next((CORPUS / case / "input").glob(f"*/mp_rank_{tp:02}_{pp:03}/*.pt"))
        state = torch.load(path, weights_only=False)["model"]
        plan.save(state, HERE / "built-in-save", rank={"tp": tp, "pp": pp}, save_id=1)

DEFINITION = re.compile(
    r"^ *((?:let|op|option|choose|layout part|part|layout) [\w.]+|\$\w+(?= +=)|\S+ -> hf\S*\w)", re.M
)
mappings = Path(sys.argv[1])
found = {
    f"{path.relative_to(mappings)} {name}"
    for path in mappings.glob("*/*.map")
    for name in DEFINITION.findall(path.read_text())
}
(HERE / "names.txt").write_text("".join(f"{line}\n" for line in sorted(found)))
