"""The real Megatron and Megatron-Bridge prove each family's map in both directions."""

import pytest
from families import FAMILIES
from support import MAPC, ROOT, cli_json, python_of, run

# Between them, these have each kind of layer.
USUAL = ["gemma3_text", "glm4_moe", "gpt_oss", "nemotron_h", "qwen3_5", "qwen3_next"]
BATCHES = 6


def batches():
    """Importing Megatron takes half a minute, so one process runs many proofs."""
    usual = [(name, FAMILIES[name].proofs[0]) for name in USUAL]
    every = [(name, options) for name, family in FAMILIES.items() for options in family.proofs]
    further = [proof for proof in every if proof not in usual]
    yield pytest.param(usual, id="usual")
    for number in range(BATCHES):
        yield pytest.param(further[number::BATCHES], id=f"further-{number}", marks=pytest.mark.full)


@pytest.mark.parametrize("proofs", batches())
def test_megatron_proves_the_maps(proofs, tmp_path):
    (tmp_path / "batch").write_text("".join(f"prove {name} {options} --mapc {MAPC}\n" for name, options in proofs))
    script = ROOT / "tests/megatron_cases/cases.py"
    said = run(python_of("megatron"), script, "batch", tmp_path / "batch", timeout=1800).stderr.splitlines()
    assert [line for line in said if line.startswith("proved ")] == [f"proved {name}" for name, _ in proofs]


def test_every_map_for_megatron_has_a_proof():
    # `test_interop.py` judges these with Megatron-Core 0.16.
    judged_elsewhere = {"llama", "mistral", "mixtral", "qwen2", "qwen3"}
    maps = [one for one in cli_json("list")["maps"] if one["framework"] == "megatron"]
    layouts = {one["layout"].removesuffix("_flat") for one in maps}
    proven = {name for name, family in FAMILIES.items() if family.proofs}
    assert layouts == {f"hf.{name}" for name in proven | judged_elsewhere}
