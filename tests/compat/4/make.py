"""Made the plan and the save in this folder, with the package of the release. It is not a test."""

from pathlib import Path

import mapc
from safetensors.numpy import load_file

HERE = Path(__file__).parent
model = load_file(HERE / "model/model.safetensors")
plan = mapc.compile("toy.map", HERE / "model", tp=2, ep=2, etp=1)
plan.write(HERE / "toy.plan")
for rank in range(2):
    share = {
        "dense.weight": model["dense.weight"][3 * rank : 3 * rank + 3],
        "experts.0.w": model[f"experts.{rank}.weight"],
        "bias": model["bias"],
    }
    plan.save(share, HERE / "save", rank={"tp": rank, "ep": rank, "etp": 0}, save_id=1)
