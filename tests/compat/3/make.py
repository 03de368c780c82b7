"""Made the model, the plan and the saves in this folder, with the package of the release. It is not a test."""

import json
import shutil
from pathlib import Path

import mapc
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
CONFIG = {"model_type": "toy"}
plan = mapc.compile("toy.map", CONFIG, tp=2)
plan.write(HERE / "toy.plan")

torch.manual_seed(0)
halves = [torch.nn.Parameter(torch.randn(2, 3)) for _ in range(2)]
optimizers = [torch.optim.AdamW([half], lr=0.25) for half in halves]
for tp, (half, optimizer) in enumerate(zip(halves, optimizers, strict=True)):
    half.square().sum().backward()
    optimizer.step()
    given = dict(optimizer=optimizer, state={"epoch": 5}, dtype="bfloat16", rank={"tp": tp}, save_id=1)
    plan.save({"w": half}, HERE / "save", **given)
plan.finish(shutil.copytree(HERE / "save", HERE / "finished"))

whole = torch.cat(halves).detach()
(HERE / "model").mkdir()
save_file({"w": whole.bfloat16()}, HERE / "model/model.safetensors")
(HERE / "model/config.json").write_text(json.dumps(CONFIG) + "\n")
expected = dict(w=whole.tolist(), step=1, lr=0.25, epoch=5)
for moment in ("exp_avg", "exp_avg_sq"):
    expected[moment] = torch.cat(
        [own.state[half][moment] for half, own in zip(halves, optimizers, strict=True)]
    ).tolist()
(HERE / "expected.json").write_text(json.dumps(expected) + "\n")
