"""A user's maps in --maps or MAPC_PATH. They repeat CoLLiE's Llama, so that the corpus has the right answers."""

import json

import mapc
import numpy
import pytest
import torch
from support import answer, assert_same, cli, cli_json, copy, edit_config, refused, source, weights, write_files

CASE = "collie-llama-tp2"
LAYOUT = """layout hf.mine:
  recognise config.model_type == "mine"
  let hidden = config.hidden_size
  let kv     = config.num_key_value_heads * hidden / config.num_attention_heads
  {model.embed_tokens,lm_head}.weight: [config.vocab_size, hidden]
  model.norm.weight:                   [hidden]
  model.layers.{i in 0..config.num_hidden_layers}:
    self_attn.{q,o}_proj.weight:             [hidden, hidden]
    self_attn.{k,v}_proj.weight:             [kv, hidden]
    mlp.{gate,up}_proj.weight:               [config.intermediate_size, hidden]
    mlp.down_proj.weight:                    [hidden, config.intermediate_size]
    {input,post_attention}_layernorm.weight: [hidden]
"""
TRAINER = """op rotary(n) = rearrange("(h t two) ... -> (h two t) ...", h=n, two=2)

trainer.mine -> hf.mine:
  store deepspeed
  evidence store == "deepspeed"
  require config.num_key_value_heads % tp == 0, "tp must divide the heads"
  model.layers.{i}:
    self_attn.q_proj.weight:            concat(dim=0) over tp, rotary(config.num_attention_heads)
    self_attn.k_proj.weight:            concat(dim=0) over tp, rotary(config.num_key_value_heads)
    {self_attn.o,mlp.down}_proj.weight: concat(dim=1) over tp
    self_attn.rotary_emb.inv_freq:      drop
  *norm.weight: same over tp
  *:            concat(dim=0) over tp
"""
SERVER = "server.mine -> hf.mine:\n  net.* -> *: concat(dim=-1) over tp\n"


@pytest.fixture
def maps(tmp_path):
    return write_files(tmp_path / "maps", {"mine/hf.map": LAYOUT, "mine/trainer.map": TRAINER, "server.map": SERVER})


@pytest.fixture
def run(tmp_path):
    return edit_config(copy(source(CASE), tmp_path / "run"), model_type="mine")


@pytest.fixture
def model(tmp_path):
    return edit_config(copy(answer(CASE), tmp_path / "model"), model_type="mine")


@pytest.mark.parametrize("by", ["option", "variable", "both"])
def test_a_users_family_is_detected_and_named_in_the_summary(maps, run, out, by):
    option = ["--maps", maps] * (by != "variable")
    done = cli("convert", run, "--to", "hf", *option, "-o", out, env={"MAPC_PATH": f":{maps}:" * (by != "option")})
    assert_same(out, answer(CASE))
    assert done.stderr == "" and "as trainer.mine at tp 2" in done.stdout
    assert f"{maps}/mine/hf.map, {maps}/mine/trainer.map (on the search path)" in done.stdout


def test_a_chain_of_two_of_them_reshards_in_one_pass(maps, run, out):
    cli("convert", run, "--to", "server", "--tp", 4, "--format", "torch", "--maps", maps, "-o", out)
    wanted = {f"net.{name}": tensor.chunk(4, -1)[3] for name, tensor in weights(answer(CASE)).items()}
    assert_same(torch.load(out / "rank_3.pt"), wanted)


def test_writing_gives_the_frameworks_own_files(maps, model, out):
    cli("convert", model, "--to", "trainer", "--tp", 2, "--maps", maps, "-o", out)
    ours, theirs = (torch.load(next(folder.rglob("mp_rank_01*")))["module"] for folder in (out, source(CASE)))
    assert_same(ours, {name: tensor for name, tensor in theirs.items() if "inv_freq" not in name})


def test_the_tools_see_them(maps, run, model, tmp_path, out):
    found = cli_json("inspect", run, "--maps", maps)
    assert found["maps"] == ["trainer.mine"] and found["splits"]["trainer.mine"] == {"tp": [1, 2]}
    assert "as trainer.mine" in cli("check", run, "--maps", maps).stdout
    assert "trainer.map" in cli("diff", run, model, "--from", "trainer", "--maps", maps).stdout
    assert f"server.mine ({maps}/server.map)" in cli("list", "--maps", maps).stdout
    cli("check", "trainer.mine", maps / "server.map", "--maps", maps)
    # A plan has its maps inside it.
    cli("compile", "trainer.mine", "--config", model, "--tp", 2, "--maps", maps, "-o", tmp_path / "mine.plan")
    cli("apply", tmp_path / "mine.plan", run, "-o", out)
    assert_same(out, answer(CASE))


def test_a_users_map_chains_with_a_built_in_one(tmp_path, out):
    maps = write_files(tmp_path / "maps", {"server.map": SERVER.replace("mine", "llama")})
    case = "megatron-llama-tp2-pp2"
    cli("convert", source(case), "--to", "server", "--maps", maps, "-o", out)
    assert_same(out, {f"net.{name}": tensor for name, tensor in weights(answer(case)).items()})


def test_a_second_layout_for_a_model_hides_no_built_in_map(maps, out):
    write_files(maps, {"mine/hf.map": LAYOUT.replace('== "mine"', '== "llama"')})
    for to, wanted in [("megatron", "megatron.llama"), ("trainer", "trainer.mine")]:
        assert cli_json("convert", answer(CASE), "--to", to, "--maps", maps, "--dry-run", "-o", out)["to"] == wanted


def test_a_map_may_have_its_layout_on_the_left(maps, model, out):
    write_files(maps, {"server.map": "hf.mine -> server.mine:\n  * -> net.*: rename\n"})
    wanted = {f"net.{name}": tensor for name, tensor in weights(model).items()}
    for command in [["convert", model, "--to", "server"], ["apply", "server.mine", model]]:
        cli(*command, "--maps", maps, "--force", "-o", out)
        assert_same(out, wanted)


@pytest.mark.parametrize("command", ["convert", "inspect", "check", "diff", "list"])
def test_a_built_in_name_is_never_taken_in_silence(tmp_path, out, command):
    maps = write_files(tmp_path / "maps", {"hf.map": LAYOUT.replace("hf.mine", "hf.llama")})
    words = dict(convert=[answer(CASE), "--to", "hf", "-o", out], diff=[answer(CASE)] * 2, list=[])
    said = cli(command, *words.get(command, [answer(CASE)]), "--maps", maps).stderr
    assert said.count(f"the layout hf.llama in {maps}/hf.map replaces the built-in one") == 1


def test_of_two_folders_the_first_counts_and_within_one_neither(maps, tmp_path, model, out):
    other = write_files(tmp_path / "other", {"server.map": SERVER.replace("net.", "other.")})
    said = cli("convert", model, "--to", "server", "--maps", other, "-o", out, env={"MAPC_PATH": maps}).stderr
    assert f"the one in {other}/server.map is used" in said and "other.lm_head.weight" in weights(out)
    write_files(maps, {"server copy.map": SERVER})
    refused("convert", model, "--to", "server", "--maps", maps, "--force", "-o", out, mentions="server copy.map")


def test_nothing_is_loaded_from_a_checkpoint(maps, run, tmp_path, out):
    write_files(run, {"hf.map": LAYOUT, "trainer.map": TRAINER})
    command = ["convert", run, "--to", "trainer", "-o", out]
    refused(*command, mentions="no framework `trainer`", cwd=run, env={"MAPC_PATH": ":"})
    (maps / "server.map").unlink()
    refused(*command, "--maps", tmp_path, mentions=["no framework `trainer`", "since it holds a checkpoint"])
    refused(*command, "--maps", "hf://org/model", mentions="not a local folder")


def test_mistakes_are_named(maps, model, out):
    command = ["convert", model, "--to", "hf", "--dry-run", "-o", out, "--maps"]
    refused(*command, maps / "server.map", mentions="name the folder that the file is in")
    refused(*command, maps, env={"MAPC_PATH": maps / "gone"}, mentions=["MAPC_PATH", "gone"])
    write_files(maps, {"._server.map": "\0", "mine/hf.map": LAYOUT.replace("recognise", "# recognise")})
    assert "does not say which models it is for" in cli(*command, maps).stderr
    write_files(maps, {"server.map": "server.mine => hf.mine"})
    refused(*command, maps, mentions=["server.map:1", "every map in --maps"])


def test_python_has_the_search_path(maps, run, model, out, monkeypatch):
    report = mapc.convert(run, maps=maps, output=out)
    assert_same(out, answer(CASE))
    assert report["map_files"] == [f"{maps}/mine/hf.map", f"{maps}/mine/trainer.map"]
    monkeypatch.setenv("MAPC_PATH", str(maps))
    plan = mapc.compile("server.mine", json.loads((model / "config.json").read_text()), tp=2)
    state = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in plan.shapes({"tp": 1}).items()}
    plan.load(state, run, rank={"tp": 1})
    wanted = weights(model)["model.layers.3.self_attn.k_proj.weight"].float().chunk(2, -1)[1]
    assert numpy.array_equal(state["net.model.layers.3.self_attn.k_proj.weight"], wanted)
