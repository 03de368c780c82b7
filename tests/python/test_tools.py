"""diff, explain, fmt, and the row-order warning."""

import json
import re
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, SMOL, answer, assert_same, cli, cli_json, source, tiny_model, trained, weights

ROTARY = 'rearrange("(h t two) ... -> (h two t) ...", h={}, two=2)'


def saved(folder, tensors, like=None):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if like:
        (folder / "config.json").write_bytes((like / "config.json").read_bytes())
    return folder


def interleaved(tensors, head):
    def rows(tensor):
        return tensor.view(-1, 2, head // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)

    return {name: rows(tensor) if re.search(r"[qk]_proj.weight", name) else tensor for name, tensor in tensors.items()}


def differences(*arguments):
    return {(found["kind"], found["name"]): found for found in cli_json("diff", *arguments, status=1)["differences"]}


def test_diff_names_the_rotary_permutation():
    printed = cli("diff", source("collie-llama-16bit"), answer("collie-llama-16bit"), status=1).stdout
    assert (
        f"q_proj.weight, 4 layers: {ROTARY.format(4)}" in printed
        and f"k_proj.weight, 4 layers: {ROTARY.format(2)}" in printed
    )
    assert cli_json("diff", source("collie-llama-16bit"), answer("collie-llama-16bit"), "--map", "collie.llama")[
        "equal"
    ]


def test_diff_names_it_on_a_perturbed_trained_model(tmp_path):
    original = {name: tensor for name, tensor in weights(trained(SMOL)).items() if re.search(r"layers\.[0-5]\.", name)}
    tuned = {
        name: (tensor + 0.1 * tensor.float().std() * torch.randn(tensor.shape)).to(tensor.dtype)
        for name, tensor in original.items()
    }
    found = differences(saved(tmp_path / "a", interleaved(tuned, 64)), saved(tmp_path / "b", original))
    rearranged = {
        name.split(".")[-2]: (one["detail"], one["confidence"], len(one["tensors"]))
        for (kind, name), one in found.items()
        if kind == "rearranged"
    }
    assert rearranged == {"q_proj": (ROTARY.format(9), "high", 6), "k_proj": (ROTARY.format(3), "high", 6)}


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    ("spoil", "mentions"),
    [
        (lambda w: w.t(), "transpose"),
        (lambda w: torch.cat(w.chunk(2)[::-1]), "reorder(dim=0, order=[1, 0])"),
        (lambda w: torch.cat([w.chunk(12, 1)[int(rank)] for rank in sorted(map(str, range(12)))], 1), "reorder(dim=1"),
        (lambda w: w.view(3, 4, 12, 144).transpose(0, 1).reshape(144, 144), "a=4, b=3"),
        (
            lambda w: torch.cat([part.reshape(3, -1, 144) for part in w.split([96, 24, 24])], 1).reshape(144, 144),
            "groups=3",
        ),
        (lambda w: torch.cat([w, torch.zeros(16, 144)]), "trim"),
    ],
)
def test_the_repair_that_diff_prints_works_as_a_map(tmp_path, out, spoil, mentions, noise):
    original = torch.randn(144, 144)
    near = original + noise * torch.randn(144, 144)
    a, b = saved(tmp_path / "a", {"w": spoil(near)}), saved(tmp_path / "b", {"w": original})
    found = differences(a, b)["rearranged", "w"]
    assert mentions in found["detail"] and found["exact"] == (noise == 0)
    (tmp_path / "repair.map").write_text(f"a -> b: {found['detail']}\n")
    cli("apply", tmp_path / "repair.map", a, "-o", out)
    assert_same(out, {"w": near})


def test_diff_reports_each_kind_within_tolerances(tmp_path):
    base = {name: torch.randn(20, 30) for name in ("same", "moved", "recast", "reshaped", "nudged", "gone")}
    other = {
        "same": base["same"],
        "new.place": base["moved"],
        "recast": base["recast"].half(),
        "reshaped": torch.randn(7, 7),
    }
    a, b = (
        saved(tmp_path / "a", base),
        saved(tmp_path / "b", other | {"nudged": base["nudged"] + 1e-3, "extra": torch.ones(3)}),
    )
    kinds = {
        ("renamed", "moved"),
        ("recast", "recast"),
        ("reshaped", "reshaped"),
        ("only_in_a", "gone"),
        ("only_in_b", "extra"),
    }
    assert set(differences(a, b, "--atol", 2e-3)) == kinds
    assert differences(a, b)["changed", "nudged"]["distance"]["largest"] == pytest.approx(1e-3, 1e-2)


def test_unrelated_checkpoints_are_no_match(tmp_path):
    a = tiny_model("llama", tmp_path / "a")
    b = saved(
        tmp_path / "b",
        {name: torch.randn_like(tensor) * 0.2 if tensor.dim() > 1 else tensor for name, tensor in weights(a).items()},
    )
    assert "no match" in cli("diff", a, b, status=1).stdout
    assert (
        "no match" in cli("infer", a, b, "-o", tmp_path / "new.map", status=1).stdout
        and not (tmp_path / "new.map").exists()
    )


def test_the_row_order_warning_speaks_only_when_the_weights_do(tmp_path, out):
    model = trained(SMOL)
    assert cli_json("check", model)["warnings"] == []
    spoiled = interleaved(weights(model), 64) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    wrong = saved(tmp_path / "wrong", spoiled, like=model)
    assert "interleaved" in cli("check", wrong, "--from", "hf").stderr
    assert "rotary rows" not in cli("check", wrong, "--from", "collie").stderr
    asked = cli("convert", wrong, "--to", "hf", "-o", out, status=2).stderr
    assert (
        "--from hf or --from collie" in asked
        and "read as hf.llama, the rotary rows of q and k look still interleaved" in asked
    )
    assert (
        cli_json("check", tiny_model("llama", tmp_path / "random", hidden_size=384, num_hidden_layers=8))["warnings"]
        == []
    )


def test_explain_traces_an_element_to_where_it_really_is():
    name, case = "model.layers.2.self_attn.q_proj.weight", "collie-llama-tp2"
    (origin,) = cli_json("explain", "collie.llama", source(case), "--element", f"{name}[21,5]")["origins"]
    assert origin["input"] == [f"{name} (rank tp 1)", [3, 5]]
    stored = torch.load(next(source(case).rglob("mp_rank_01_model_states.pt")), weights_only=False)["module"][name]
    assert torch.equal(stored[3], weights(answer(case))[name][21])


def test_explain_accounts_for_every_byte_and_marks_losses():
    case = "megatron-llama-tp4-kv2"
    rules = cli_json("explain", "megatron.llama", "--config", answer(case), "--tp", 4)["rules"]
    assert sum(rule["bytes"] for rule in rules) == sum(2 * tensor.numel() for tensor in weights(answer(case)).values())
    assert sorted(rule["rule"].split(".")[1] for rule in rules if rule["lossy"]) == ["embedding", "output_layer"]
    shapes = next(rule for rule in rules if "linear_qkv" in rule["rule"])["steps"][-1]["shapes"]
    assert sorted(shapes) == [[16, 32], [16, 32], [32, 32]]


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = "<script>alert(1)</script>&"
    cli("explain", "hf", saved(tmp_path / "a", {name: torch.ones(3, 3)}), "--html", tmp_path / "page.html")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, *dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert (
        name in texts
        and any(tag[0] == "rect" for tag in tags)
        and not any({"script", "src", "href"} & set(tag) for tag in tags)
    )


def test_fmt_keeps_comments_and_settles(tmp_path):
    (path := tmp_path / "a.map").write_bytes(
        b"# top\r\na->b :\r\n\t# why\r\n\tx->y:concat( dim=0 )  over tp,transpose   # how\r\n"
        b"\tlong.name:rename\r\n\r\n\r\n"
    )
    cli("fmt", "--check", path, status=1)
    cli("fmt", tmp_path)
    assert (
        path.read_text()
        == "# top\na -> b:\n  # why\n  x -> y:    concat(dim=0) over tp, transpose  # how\n  long.name: rename\n"
    )
    cli("fmt", "--check", path)


def test_the_textmate_grammar_knows_every_keyword_and_operation():
    patterns = json.loads((ROOT / "grammar/map.tmLanguage.json").read_text())["patterns"]
    matchers = [re.compile(pattern["match"]) for pattern in patterns if "match" in pattern]
    keywords = re.findall(r"^kw_(\w+)", (ROOT / "grammar/map.pest").read_text(), re.M)
    operations = re.findall(r'^    \("(\w+)", &\[', (ROOT / "src/compile/operation.rs").read_text(), re.M)
    assert len(keywords) > 10 and len(operations) > 10
    assert [word for word in keywords + operations if not any(matcher.match(f"{word} ") for matcher in matchers)] == []
