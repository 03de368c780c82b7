"""The group `scale`: costs that must follow a rank's share or the input's size, on local files."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from measure import Command, observed, once, remove
from targets import best, best_in_turn, figures, generated, require, row, script, size_of

if TYPE_CHECKING:
    from run import Bench

RULES, STACKED, EXPERTS = 9_000, 24_000, 384
FSDP_RANKS, COLUMN_RANKS = 1024, 40


def best_load(bench: "Bench", source: Path) -> tuple[float, float, float]:
    """Seconds, peak RSS and the share, both in MiB."""
    runs = [figures(observed(script("with_numpy.py", "load_kimi", source))[1]) for _ in range(bench.runs)]
    return min(run["seconds"] for run in runs), min(run["rss_mib"] for run in runs), runs[0]["share_bytes"] / 2**20


def rank(bench: "Bench") -> None:
    seconds, peak, _ = best_load(bench, generated(bench, "narrow_kimi"))
    row(
        "61 layers of 384 experts at tp 8, pp 16, ep 16: one rank compiles and loads, at narrow widths so that "
        "its tensors do not count",
        f"{seconds:.2f} s, {peak:.0f} MiB",
        "1 s, 128 MiB",
    )
    seconds, peak, share = best_load(bench, generated(bench, "kimi"))
    cost = f"{seconds:.2f} s, {peak - share:.0f} MiB beside {share:,.0f} MiB of tensors"
    row("... at Kimi K2's widths, from sparse files", cost)


def plan(bench: "Bench") -> None:
    file = bench.folder / "kimi.plan"
    once(script("with_numpy.py", "load_kimi", generated(bench, "kimi"), file))
    row("The `.plan` file at Kimi K2's widths", f"{file.stat().st_size / 1e6:.3f} MB", "1 MB")
    file.unlink()


def planning(bench: "Bench") -> None:
    remove(bench.out)
    command = bench.convert(generated(bench, "kimi"), "--to", "megatron", "--tp", 8, "--dry-run")
    plans, refusals = [], []
    for _ in range(bench.runs):
        result, printed = observed([*command, "--ep", 16, "--json"])
        require(json.loads(printed)["bytes"] > 2e12, f"the plan lacks tensors:\n{printed}")
        plans.append(result)
        result, printed = observed([*command, "--ep", 7], [2])
        require("6, 8, 12" in printed, f"the refusal does not give the degrees that divide:\n{printed}")
        refusals.append(result)
    planned, refused = best(plans), best(refusals)
    cost = f"{planned.seconds:.2f} s, {planned.rss_mib:.0f} MiB"
    row("Planning that whole conversion at tp 8, ep 16", cost, "3 s, 512 MiB")
    row(
        "Refusing `--ep 7`, with the degrees that divide",
        f"{refused.seconds / planned.seconds:.2f} times the dry run "
        f"({refused.seconds:.2f} s and {planned.seconds:.2f} s)",
        "2 times",
    )


def dcp(bench: "Bench") -> None:
    source = bench.made(f"adam-{FSDP_RANKS}", lambda out: script("many_ranks.py", "with_adam", out, FSDP_RANKS))
    remove(bench.out)
    runs = [observed(bench.convert(source, "--to", "hf", "--dry-run", "--json")) for _ in range(bench.runs)]
    require(all('"tensors": 723,' in printed for _, printed in runs), f"the plan lacks tensors:\n{runs[0][1]}")
    opened = best([result for result, _ in runs])
    job = f"Opening a 70B DCP with Adam from {FSDP_RANKS:,} ranks"
    row(job, f"{opened.seconds:.1f} s, {opened.rss_mib:.0f} MiB", "20 s, 1,024 MiB")


def applied(bench: "Bench", source: Path) -> Command:
    return [bench.mapc, "apply", source / "job.map", source / "model.safetensors", "-o", bench.out, "--no-sync"]


def growth(bench: "Bench", kind: str, count: int, things: str) -> None:
    sources = [generated(bench, kind, count), generated(bench, kind, 10 * count)]
    few, many = best_in_turn(bench, [applied(bench, source) for source in sources], sources)
    once(script("with_numpy.py", f"check_{kind}", sources[1], bench.out))
    row(
        f"{10 * count:,} {things} against {count:,}",
        f"{many.seconds / few.seconds:.1f} times ({many.seconds:.2f} s and {few.seconds:.2f} s)",
        "12 times",
    )


def rules(bench: "Bench") -> None:
    growth(bench, "rules", RULES, "rules")


def stack(bench: "Bench") -> None:
    growth(bench, "stack", STACKED, "stacked tensors")


def distributed(bench: "Bench") -> None:
    job = bench.made(f"columns-{COLUMN_RANKS}", lambda out: script("many_ranks.py", "by_columns", out, COLUMN_RANKS))
    command = [bench.mapc, "apply", job / "job.map", job / "ranks", "--from-tp", COLUMN_RANKS, "-o", bench.out]
    command += ["--distributed", "--timeout", 60, "--max-shard-size", "1KB", "--no-sync"]
    workers = [["env", f"RANK={worker}", "WORLD_SIZE=2", *command] for worker in range(2)]
    peaks = []
    for _ in range(bench.runs):
        remove(bench.out)
        with ThreadPoolExecutor(len(workers)) as pool:
            peaks.append(max(result.rss_mib for result in pool.map(once, workers)))
    bench.expect(job / "answer")
    title = "`--distributed` on a torch input that is split by columns: the larger of two workers"
    row(title, f"{min(peaks):.0f} MiB", "128 MiB")


def transpose(bench: "Bench") -> None:
    source, rules = bench.merged(), bench.folder / "transpose.map"
    rules.write_text("a -> b:\n  *norm.weight: rename\n  *: transpose\n")
    commands = [["cp", "-r", source, bench.out], [bench.mapc, "apply", rules, source, "-o", bench.out, "--no-sync"]]
    copy, result = best_in_turn(bench, commands, [source])
    bench.expect(bench.derived("transposed"))
    row(
        "Every matrix transposed, 2.2 GB",
        f"{result.seconds / copy.seconds:.2f} times `cp` (mapc {result.seconds:.2f} s), "
        f"read {result.read_gb * 1e9 / size_of(source):.2f} times",
        "1.0 times `cp`, read once",
    )


def unstack(bench: "Bench") -> None:
    source = generated(bench, "unstack", EXPERTS)
    [result] = best_in_turn(bench, [applied(bench, source)], [source])
    once(script("with_numpy.py", "check_unstack", source, bench.out))
    row(
        f"`unstack` of {EXPERTS} experts on the last axis, {size_of(source) / 1e6:.0f} MB",
        f"read {result.read_gb * 1e9 / size_of(source):.2f} times ({result.seconds:.2f} s)",
        "1.25 times",
    )


JOBS = [rank, plan, planning, dcp, rules, stack, distributed, transpose, unstack]
