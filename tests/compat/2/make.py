"""Made the model, the plan and the save in this folder, with the package of the release. It is not a test."""

import json
from pathlib import Path

import mapc
import numpy
from safetensors.numpy import save_file

HERE = Path(__file__).parent
CONFIG = {"model_type": "toy", "hidden_size": 3}
SHAPES = {"dense.weight": (6, 3), "experts.0.weight": (4, 3), "experts.1.weight": (4, 3), "bias": (2,)}
random = numpy.random.default_rng(0)
model = {name: random.random(shape, numpy.float32) for name, shape in SHAPES.items()}
(HERE / "model").mkdir()
save_file(model, HERE / "model/model.safetensors")
(HERE / "model/config.json").write_text(json.dumps(CONFIG) + "\n")

plan = mapc.compile("toy.map", CONFIG, tp=2, ep=2, etp=1)
plan.write(HERE / "toy.plan")
for rank in range(2):
    share = {
        "dense.weight": model["dense.weight"][3 * rank : 3 * rank + 3],
        "experts.0.w": model[f"experts.{rank}.weight"],
        "bias": model["bias"],
    }
    plan.save(share, HERE / "save", rank={"tp": rank, "ep": rank, "etp": 0}, save_id=1)
