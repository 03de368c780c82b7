"""A program that uses all of the release's Python interface: program.py CORPUS SCRATCH. Never change what it calls."""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import mapc
import numpy
import torch.distributed
from safetensors.numpy import load_file

case, scratch = Path(sys.argv[1]) / "collie-llama-tp2", Path(sys.argv[2])
mapc.convert(case / "expected", output=scratch / "wide", dtype="float32", source="hf")
answer = load_file(scratch / "wide/model.safetensors")


def assert_answer(tensors):
    tensors = tensors if isinstance(tensors, dict) else load_file(tensors / "model.safetensors")
    assert tensors.keys() == answer.keys()
    assert all(numpy.array_equal(tensors[name], answer[name]) for name in answer)


def blank(plan, rank=None):
    return {name: numpy.zeros(shape, "f4") for name, shape in plan.shapes(rank).items()}


def raised(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        assert isinstance(error, mapc.MapcError) and str(error)
        return error.diagnostics[0]
    raise AssertionError(f"no {kind}")


report = mapc.convert(
    case / "input",
    "hf",
    output=scratch / "converted",
    source="collie",
    config=case / "input/config.json",
    tp=1,
    pp=1,
    ep=1,
    vp=1,
    set={"rms_norm_eps": 1e-5},
    format="safetensors",
    dtype=torch.float32,
    optimizer=False,
    keep=(),
    drop=(),
    max_shard_size="1GB",
    memory=1 << 20,
    force=True,
    sync=False,
)
assert_answer(scratch / "converted")
fields = "input from from_mesh choices to mesh format output shapes_checked tensors cast moments dropped files"
assert set(f"{fields} files_reused bytes seconds dry_run warnings".split()) <= report.keys()
assert (report["from"], report["from_mesh"]["tp"], report["tensors"]) == ("collie.llama", 2, 39)

plan = mapc.compile("collie.llama", case / "input", tp=2, pp=1, ep=1, vp=1, set={"names": "current"})
plan.write(scratch / "llama.plan")
plan = pickle.loads(pickle.dumps(mapc.Plan.read(scratch / "llama.plan")))
assert plan.mesh == dict(tp=2, pp=1, ep=1, vp=1) and "collie.llama" in repr(plan)

shards = [blank(plan, {"tp": tp}) for tp in range(2)]
for tp, shard in enumerate(shards):
    plan.load(shard, case / "expected", rank={"tp": tp}, source="hf", drop=(), memory="1MiB", threads=1)
assert_answer(plan.apply(shards, dtype="float32", keep=(), drop=(), replicas="first", threads=1))
assert_answer(plan.apply(plan.inverse().apply(answer, out=[blank(plan), blank(plan)])))

given = dict(save_id=1, dtype="float32", sync=False, memory="1MiB", threads=1)
plan.save(shards[0], scratch / "step", rank={"tp": 0, "dp": 0}, drop=(), **given)
assert "tp 1" in raised(mapc.RankTimeoutError, plan.finish, scratch / "step", timeout=0, save_id=1).message
plan.save_async(shards[1], scratch / "step", rank={"tp": 1}, drop=(), **given).result()
plan.finish(scratch / "step", timeout=10, replicas="equal", max_shard_size="1GB", **given)
assert_answer(scratch / "step")

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
source_plan, target_plan = (mapc.compile(name, case / "input") for name in ("collie.llama", "hf.llama"))
target = blank(target_plan)
reshard = mapc.Reshard(
    source_plan,
    target_plan,
    source=source_plan.inverse().apply(answer)[0],
    target=target,
    source_rank={"tp": 0},
    target_rank={"tp": 0},
    group=None,
    memory="1MiB",
    timeout=10,
)
reshard.run()
assert reshard.bytes_received == 0
assert_answer(target)

diagnostic = raised(mapc.UsageError, mapc.compile, "collie.lama")
assert isinstance(diagnostic, mapc.Diagnostic) and "collie.llama" in diagnostic.help
assert not diagnostic.is_warning and not diagnostic.notes
raised(mapc.MapError, mapc.compile, "a -> b:\n  w: conact\n")
raised(mapc.StorageError, mapc.convert, scratch / "absent")
raised(mapc.CheckpointError, mapc.convert, case.parent / "mishap-truncated-torch/input", output=scratch / "never")
assert issubclass(mapc.DeviceError, mapc.MapcError)
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    mapc.convert(case.parent / "deepspeed-phi-zero3-dp3/input", output=scratch / "unchecked")
assert mapc.MapcWarning in [warning.category for warning in said]
assert mapc.__version__ in subprocess.check_output([sys.executable, "-m", "mapc", "--version"], text=True)
