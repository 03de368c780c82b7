"""The Python package, against the files that the frameworks wrote themselves."""

import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import mapc
import numpy
import pytest
import torch
from support import CORPUS, ROOT, answer, assert_same, cli, cli_json, logits, run, source, torchrun, weights

CASE = "colossalai-llama-tp2-pp2"
RANKS = [{"tp": tp, "pp": pp} for pp in (0, 1) for tp in (0, 1)]


@pytest.fixture
def plan():
    return mapc.compile("colossalai.llama", answer(CASE), tp=2, pp=2)


@pytest.fixture
def shards():
    return [torch.load(source(CASE) / f"rank_{rank}.pt") for rank in range(4)]


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OldDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = lambda stream=None: tensor.__dlpack__(), tensor.__dlpack_device__


def test_apply_gathers_and_its_inverse_splits(plan, shards):
    assert_same(plan.apply(shards), answer(CASE))
    for ours, theirs in zip(
        pickle.loads(pickle.dumps(plan)).inverse().apply(weights(answer(CASE))), shards, strict=True
    ):
        assert_same(ours, theirs)
    arrays = plan.apply([{name: tensor.float().numpy() for name, tensor in shard.items()} for shard in shards])
    assert all(numpy.array_equal(arrays[name], tensor.float()) for name, tensor in weights(answer(CASE)).items())


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("checkpoint", [answer(CASE), source(CASE)])
def test_load_fills_strided_tensors_in_place(plan, shards, wrap, checkpoint):
    live = {name: torch.zeros(tensor.shape[::-1], dtype=tensor.dtype).t() for name, tensor in shards[3].items()}
    plan.load({name: wrap(tensor) for name, tensor in live.items()}, checkpoint, rank=RANKS[3])
    assert_same(live, shards[3])


def test_filling_jaxs_arrays_is_warned_of(plan, shards, monkeypatch):
    # As JAX's do, these arrays give a capsule that has no flags.
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=OldDLPack))
    live = {name: OldDLPack(torch.zeros_like(tensor)) for name, tensor in shards[3].items()}
    with pytest.warns(mapc.MapcWarning, match="immutable"):
        plan.load(live, answer(CASE), rank=RANKS[3])
    with pytest.warns(mapc.MapcWarning, match="immutable"):
        mapc.compile("hf").apply(shards[3], out=live)


@pytest.mark.parametrize(
    ("state", "mentions"), [({7: numpy.ones(2)}, "name has to be text"), ({"w": numpy.array(["a"])}, "w has the dtype")]
)
def test_a_tensor_that_cannot_be_described_is_refused(state, mentions):
    with pytest.raises(mapc.UsageError, match=mentions):
        mapc.compile("hf").apply(state)


def test_a_read_only_dlpack_tensor_is_read_and_never_filled():
    plan, frozen, ones = mapc.compile("hf"), numpy.arange(6.0), numpy.ones(6)
    frozen.flags.writeable = False
    with pytest.raises(mapc.UsageError, match="w is read-only"):
        plan.apply({"w": ones}, out={"w": OnlyDLPack(frozen)})
    plan.apply({"w": OnlyDLPack(frozen)}, out={"w": OnlyDLPack(ones)})
    assert frozen.tolist() == ones.tolist() == [0, 1, 2, 3, 4, 5]


def test_load_reads_only_this_ranks_share(tmp_path):
    from safetensors.torch import save_file

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    save_file(
        whole := {"rows": torch.randn(512, 4096), "columns": torch.randn(512, 4096)}, tmp_path / "model.safetensors"
    )
    plan = mapc.compile("a -> b:\n  rows: concat(dim=0) over tp\n  columns: concat(dim=1) over tp\n", tp=4)
    live, before = {"rows": torch.empty(128, 4096), "columns": torch.empty(512, 1024)}, bytes_read()
    plan.load(live, tmp_path, rank={"tp": 2})
    assert 0 <= bytes_read() - before - (4 << 20) < 50_000
    assert_same(live, {"rows": whole["rows"][256:384], "columns": whole["columns"][:, 2048:3072]})


def test_a_save_is_finished_in_place_or_converted_as_it_is(tmp_path, plan, shards, out):
    out.mkdir()
    (out / "trainer_state.json").write_text("{}")
    for shard, rank in zip(shards, RANKS, strict=True):
        plan.save(shard, out, rank=rank)
        plan.save(shard, out, rank=rank | {"dp": 1})
    assert len(list(out.rglob("*.safetensors"))) == 4
    assert cli_json("convert", out, "--to", "hf", "-o", tmp_path / "converted")["from"] == "colossalai.llama"
    assert_same(tmp_path / "converted", answer(CASE))
    run(
        sys.executable,
        "-c",
        "import mapc, sys; mapc.compile('colossalai.llama', sys.argv[1], tp=2, pp=2).finish(sys.argv[2])",
        answer(CASE),
        out,
    )
    plan.finish(out, timeout=0)
    assert sorted(path.name for path in out.iterdir()) == [
        ".mapc-finished",
        "config.json",
        "model.safetensors",
        "trainer_state.json",
    ]
    assert torch.equal(logits(out), logits(answer(CASE)))


def test_plain_processes_that_share_a_folder_all_save_and_all_finish(out):
    script = """
import sys, numpy, mapc
rank, plan = int(sys.argv[1]), mapc.compile("a -> b: concat(dim=0) over tp", tp=4)
for step in range(3):
    plan.save({"w": numpy.full(2, 10 * step + rank)}, sys.argv[2], rank={"tp": rank})
    plan.finish(sys.argv[2], timeout=60)
assert "torch" not in sys.modules
"""
    processes = [subprocess.Popen([sys.executable, "-W", "ignore", "-c", script, str(rank), out]) for rank in range(4)]
    assert [process.wait(100) for process in processes] == [0] * 4
    assert weights(out)["w"].tolist() == [20, 20, 21, 21, 22, 22, 23, 23]


def test_an_asynchronous_save_keeps_the_values_of_its_moment(plan, shards, out):
    pending = [
        plan.save_async(shard, out, rank=rank, save_id=7) for shard, rank in zip(shards[:1], RANKS, strict=False)
    ]
    for tensor in shards[0].values():
        tensor.zero_()
    for shard, rank in zip(shards[1:], RANKS[1:], strict=True):
        plan.save(shard, out, rank=rank, save_id=7)
    plan.finish(out, timeout=30)
    assert pending[0].result() is None
    assert_same(out, answer(CASE))


def test_a_rank_that_skips_the_save_is_named_and_the_next_save_warns(tmp_path, plan, shards, out):
    for index in (0, 1, 3):
        plan.save(shards[index], out, rank=RANKS[index])
    with pytest.raises(mapc.RankTimeoutError, match=r"no part from rank \(tp 0, pp 1\)") as caught:
        plan.finish(out, timeout=0.2)
    assert isinstance(caught.value, TimeoutError) and "every rank" in caught.value.diagnostics[0].help
    assert "rank (tp 0, pp 1)" in cli("convert", out, "--to", "hf", status=2).stderr
    with pytest.warns(mapc.MapcWarning, match="never completed"):
        plan.save(shards[0], tmp_path / "next", rank=RANKS[0])


def test_stale_parts_do_not_complete_a_later_save(plan, shards, out):
    plan.save(shards[2], out, rank=RANKS[2], save_id=1)
    for index in (0, 1, 3):
        plan.save(shards[index], out, rank=RANKS[index], save_id=2)
    with pytest.raises(mapc.RankTimeoutError, match="stale"):
        plan.finish(out, timeout=0)


def test_a_damaged_part_is_refused_and_kept(plan, shards, out):
    for shard, rank in zip(shards, RANKS, strict=True):
        plan.save(shard, out, rank=rank)
    part = next(out.rglob("tp1-pp0*.safetensors"))
    raw = bytearray(part.read_bytes())
    raw[len(raw) // 2] ^= 4
    part.write_bytes(raw)
    with pytest.raises(mapc.CheckpointError, match="checksum|differ"):
        plan.finish(out)
    assert part.exists() and not weights(out)


def test_a_process_group_on_a_tensor_is_no_obstacle(plan, shards, out):
    for shard, rank in zip(shards, RANKS, strict=True):
        for tensor in shard.values():
            tensor.dist_layout = threading.Lock()
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(shard)
        plan.save(shard, out, rank=rank)
    plan.finish(out)
    assert_same(out, answer(CASE))


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("spoil", "error", "mentions"),
    [
        (lambda tensor: torch.empty(0), mapc.CheckpointError, "placeholders"),
        (freed, mapc.CheckpointError, "storage has been freed"),
        (lambda tensor: tensor.to("meta"), mapc.CheckpointError, "meta device"),
        (lambda tensor: tensor[1:], mapc.MapError, "in the plan"),
        (lambda tensor: None, mapc.MapError, "does not have"),
    ],
)
def test_what_is_not_a_weight_raises_before_anything_is_written(plan, shards, out, spoil, error, mentions):
    shards[0]["model.embed_tokens.weight"] = spoil(shards[0]["model.embed_tokens.weight"])
    with pytest.raises(error, match=mentions) as caught:
        plan.save(shards[0], out, rank=RANKS[0])
    assert "embed_tokens" in str(caught.value) and not out.exists()


def test_saving_needs_no_second_copy_of_the_model(out):
    script = """
import resource, sys, numpy, mapc
plan, state = mapc.compile("a -> b: concat(dim=1) over tp", tp=2), {"w": numpy.ones((4096, 8192), "f4")}
before = resource.getrusage(0).ru_maxrss
for rank in (0, 1):
    plan.save(state, sys.argv[1], rank={"tp": rank}, sync=False, memory="8MiB")
plan.finish(sys.argv[1], sync=False, memory="8MiB")
assert resource.getrusage(0).ru_maxrss - before < 64 << 10
"""
    run("sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", script, out)
    assert weights(out)["w"].shape == (4096, 16384)


def test_bad_arguments_are_typed_errors(plan, shards, out):
    for call in [
        lambda: plan.save(shards[0], out),
        lambda: plan.save(shards[0], out, rank={"tp": 2}),
        lambda: plan.save(shards[0], out, rank={"tensor": 0}),
        lambda: plan.apply(shards[:3]),
        lambda: mapc.compile("collie.lama", {}),
        lambda: mapc.compile("hf").load(
            {"lm_head.weight": numpy.broadcast_to(numpy.float32(0), (96, 32))}, answer(CASE), drop="model.*"
        ),
    ]:
        with pytest.raises(mapc.UsageError):
            call()


def test_other_threads_run_and_ctrl_c_works(out):
    script = """
import mapc, os, signal, sys, threading
signal.signal(2, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), 2)).start()
mapc.compile('hf').finish(sys.argv[1], timeout=600)
"""
    assert "KeyboardInterrupt" in run(sys.executable, "-c", script, out, status=-signal.SIGINT, timeout=60).stderr


def test_the_package_gives_the_command(out):
    run(Path(sys.executable).with_name("mapc"), "convert", source(CASE), "--to", "hf", "-o", out)
    assert_same(out, answer(CASE))
    assert mapc.convert(out, "colossalai", tp=2, output=out.with_name("shards"))["tensors"] == 78


def test_a_live_reshard_between_processes():
    assert torchrun(4, ROOT / "tests/interop/reshard_live.py", ROOT / "tests/corpus").stdout.count("resharded") == 4


def test_a_program_written_for_the_release_still_runs(tmp_path):
    run(sys.executable, ROOT / "tests/compat/1/program.py", CORPUS, tmp_path)
