"""The group `headline`: DeepSeek-V3 in block FP8 to Megatron's `torch_dist`, beside Megatron-Bridge's own import."""

from pathlib import Path
from typing import TYPE_CHECKING

from measure import Command, in_turn, observed, once, prepare, remove
from targets import HERE, best, figures, generated, row, size_of

if TYPE_CHECKING:
    from run import Bench

MEGATRON = HERE.parent / ".venvs/megatron/bin/python"


def with_bridge(function: str, *folders: Path) -> Command:
    return ["env", "HF_HUB_OFFLINE=1", MEGATRON, HERE / "with_bridge.py", function, *folders]


def measure_headline(bench: "Bench") -> None:
    """Megatron flushes its files, so mapc does too."""
    source, answer = generated(bench, "deepseek_fp8"), bench.folder / "imported"
    if not (source / "tokenizer.json").exists():
        once(with_bridge("tokenizer", source))
    bridge_runs, mapc_runs = [], []
    for _ in range(bench.runs):
        remove(bench.out)
        prepare(answer, [source])
        result, printed = observed(with_bridge("convert", source, answer))
        bridge_runs.append(result._replace(seconds=figures(printed)["seconds"]))
        prepare(bench.out, [source])
        mapc_runs.append(once(bench.convert(source, "--to", "megatron", "--dequantize", "--format", "dcp")))
    once(with_bridge("identical", bench.out, answer))
    dd = ["dd", "if=/dev/zero", f"of={answer}", "bs=1M", f"count={size_of(bench.out) >> 20}", "conv=fsync"]
    [dd_runs] = in_turn([dd], answer, [], bench.runs)

    bridge, mapc = best(bridge_runs), best(mapc_runs)
    sizes = f"{size_of(source) / 1e9:.1f} GB to {size_of(bench.out) / 1e9:.1f} GB"
    row(f"mapc, {sizes}, flushed", f"{mapc.seconds:.2f} s, {mapc.rss_mib:.0f} MiB")
    row("Megatron-Bridge, timed after its imports", f"{bridge.seconds:.2f} s, {bridge.rss_mib:,.0f} MiB")
    row("mapc's speed", f"{bridge.seconds / mapc.seconds:.1f} times", "10 times")
    row("mapc's memory", f"1/{bridge.rss_mib / mapc.rss_mib:.0f}", "1/50")
    row("`dd` of as many zeros, flushed", f"{best(dd_runs).seconds:.2f} s")
    remove(answer)
    remove(bench.out)
