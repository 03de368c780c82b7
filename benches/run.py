"""Measures mapc beside `cp` and today's converters, checks its outputs, and prints Markdown tables.

Start it with `scripts/bench`. It needs Linux, 16 GB of memory, and 45 GB of disk.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import scale_jobs
import storage_jobs
from encoding_jobs import measure_encodings
from gguf_jobs import measure_gguf
from headline_jobs import measure_headline
from install_jobs import measure_install
from measure import Command, Measurement, once, paired, prepare, remove
from s3_server import serving
from targets import HEADER, heading

HERE = Path(__file__).parent
PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
JOB_HEADER = "| Job | Seconds | Times `cp` | Peak RSS, MiB | GB read | Calls |\n|---|--:|--:|--:|--:|--:|"


class Bench:
    def __init__(self, mapc: Path, folder: Path, runs: int, times_peers: bool) -> None:
        self.mapc, self.folder, self.runs, self.out = mapc, folder, runs, folder / "out"
        self.times_peers = times_peers

    def made(self, name: str, command: Callable[[Path], Command]) -> Path:
        """An input, which is kept between runs in the same folder."""
        if not (self.folder / name).exists():
            try:
                once(command(self.folder / name))
            except BaseException:
                remove(self.folder / name)
                raise
        return self.folder / name

    def collie(self, layers: int = 22) -> Path:
        return self.made(
            f"collie-{layers}", lambda out: [PYTHON, HERE / "big_checkpoint.py", out, "--layers", layers, "--tp", 4]
        )

    def merged(self, layers: int = 22) -> Path:
        """The right answer, from the torch script."""
        return self.made(f"merged-{layers}", lambda out: [PYTHON, HERE / "torch_merge.py", self.collie(layers), out])

    def derived(self, kind: str, layers: int = 22, launcher: Command = (PYTHON,)) -> Path:
        return self.made(kind, lambda out: [*launcher, HERE / "with_torch.py", kind, self.merged(layers), out])

    def convert(self, source: Path, *options: object) -> Command:
        return [self.mapc, "convert", source, "-o", self.out, *options]

    def job(
        self,
        title: str,
        command: Command,
        source: Path,
        larger: Path,
        peers: dict[str, Command] | None = None,
        flush: bool = False,
        runs: int | None = None,
    ) -> None:
        copy: Command = (
            ["sh", "-c", f"cp -r '{larger}' '{self.out}' && sync"] if flush else ["cp", "-r", larger, self.out]
        )
        inputs = list({source, larger})
        slow = paired(peers, self.out, [source], min(self.runs, 3)) if peers and self.times_peers else {}
        fast = paired(
            {"cp": copy, title: command if flush else [*command, "--no-sync"]}, self.out, inputs, runs or self.runs
        )
        for name, result in [(title, fast[title]), *((f"... {name}", result) for name, result in slow.items())]:
            versus = "" if name == title else f" ({result.seconds / fast[title].seconds:.0f} times mapc)"
            figures = f"{result.seconds:.2f} | {result.seconds / fast['cp'].seconds:.2f} | {result.rss_mib:.0f}"
            print(
                f"| {name}{versus} | {figures} | "
                + (f"{result.read_gb:.2f} | {result.calls:,} |" if name == title else "| |"),
                flush=True,
            )

    def expect(self, answer: Path, check: str = "equal", output: Path | None = None) -> None:
        once([PYTHON, HERE / "with_torch.py", check, output or self.out, answer])

    def merge(self) -> None:
        collie, merged = self.collie(), self.merged()
        print(JOB_HEADER)
        gather = self.convert(collie, "--to", "hf")
        self.job(
            "CoLLiE tp 4 to Hugging Face, 2.2 GB",
            gather,
            collie,
            collie,
            {"`torch_merge.py`": [PYTHON, HERE / "torch_merge.py", collie, self.out]},
        )
        self.expect(merged)
        self.job("the same with `--memory 4MiB`", [*gather, "--memory", "4MiB"], collie, collie)
        self.expect(merged)
        self.job("the same flushed, against `cp` and `sync`", gather, collie, collie, flush=True)
        self.job("Hugging Face to CoLLiE tp 4", self.convert(merged, "--to", "collie", "--tp", 4), merged, collie)
        self.expect(collie, "equal_ranks")

    def others(self) -> None:
        merged, small = self.merged(), self.merged(8)
        print(JOB_HEADER)
        megatron = self.made(
            "megatron", lambda out: [self.mapc, "convert", merged, "--to", "megatron", "--tp", 4, "-o", out]
        )
        self.job(
            "Megatron tp 4 to tp 2, 2.2 GB", self.convert(megatron, "--to", "megatron", "--tp", 2), megatron, megatron
        )
        once([self.mapc, "convert", self.out, "--to", "hf", "--no-sync", "--force", "-o", self.folder / "back"])
        self.expect(merged, output=self.folder / "back")
        shutil.rmtree(self.folder / "back")

        zero3 = self.derived("zero3", 8)
        needed = self.made("zero3-weights", lambda out: [self.mapc, "convert", zero3, "--to", "hf", "-o", out])
        script = [PYTHON, "-m", "deepspeed.utils.zero_to_fp32", zero3, self.out, "--safe_serialization"]
        self.job(
            "ZeRO-3 on 4 ranks, 1.9 GB of weights in 5.8",
            self.convert(zero3, "--to", "hf"),
            zero3,
            needed,
            {"`zero_to_fp32.py`": script},
        )
        self.expect(small)

        dcp = self.derived("distributed", launcher=[*TORCHRUN, "--nproc-per-node=3"])
        script = [
            "sh",
            "-c",
            f"mkdir '{self.out}' && '{PYTHON}' -m torch.distributed.checkpoint.format_utils "
            f"dcp_to_torch '{dcp}' '{self.out}/model.pt'",
        ]
        self.job("DCP on 3 ranks, 2.2 GB", self.convert(dcp, "--to", "hf"), dcp, dcp, {"`dcp_to_torch`": script})
        self.expect(merged)

        fp32 = self.derived("fp32")
        self.job("float32 to bfloat16, 4.4 GB", self.convert(fp32, "--to", "hf", "--dtype", "bf16"), fp32, fp32)
        self.expect(merged)

    def encodings(self) -> None:
        print(JOB_HEADER)
        measure_encodings(self)

    def gguf(self) -> None:
        print(JOB_HEADER)
        measure_gguf(self)

    def row(self, title: str, result: Measurement) -> None:
        print(f"| {title} | {result.seconds:.2f} | {result.rss_mib:.0f} |", flush=True)

    def large(self) -> None:
        print(JOB_HEADER)
        source = self.collie(224)
        self.job(
            "CoLLiE tp 4 to Hugging Face, 20 GB, partly uncached",
            self.convert(source, "--to", "hf"),
            source,
            source,
            runs=1,
        )
        once([self.mapc, "diff", source, self.out, "--from", "collie"])
        shutil.rmtree(source)

    def planning(self) -> None:
        print("| Planning, under `ulimit -n 256` | Seconds | Peak RSS, MiB |\n|---|--:|--:|")
        remove(self.out)
        to_megatron = ["--to", "megatron", "--pp", 2, "--ep", 32]
        for title, kind, size, options in [
            ("30,000 tensors (0.9 TB) to Megatron at pp 2, ep 32", "experts", 38, to_megatron),
            ("61,000 tensors (1.8 TB) to the same", "experts", 78, to_megatron),
            ("61,000 tensors to Hugging Face", "experts", 78, ["--to", "hf"]),
            ("405B under ZeRO-3 on 512 ranks to Hugging Face", "zero3", 512, ["--to", "hf"]),
            ("405B under ZeRO-3 on 1,024 ranks to Hugging Face", "zero3", 1024, ["--to", "hf"]),
        ]:
            source = self.made(
                f"{kind}-{size}", lambda out, kind=kind, size=size: [PYTHON, HERE / "sparse.py", kind, out, size]
            )
            command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *self.convert(source, "--dry-run", *options)]
            self.row(title, sorted(once(command) for _ in range(3))[1])

    def limits(self) -> None:
        print("| Refusing input past a limit on | Seconds | Peak RSS, MiB |\n|---|--:|--:|")
        commands = json.loads(subprocess.check_output([PYTHON, HERE / "past_limits.py", self.folder / "limits"]))
        capped = ["sh", "-c", 'ulimit -d 524288 && exec "$@"', "sh", self.mapc]
        results = sorted(((once([*capped, *words], [2]), title) for title, words in commands.items()), reverse=True)
        for result, title in results[:4]:
            self.row(title, result)
        others = [result for result, _ in results[4:]]
        self.row(f"each of {len(others)} more, at most", Measurement(*map(max, zip(*others, strict=True))))

    def tools(self) -> None:
        print("| Tool, on 2.2 GB | Seconds | Peak RSS, MiB |\n|---|--:|--:|")
        collie, merged, naive = self.collie(), self.merged(), self.folder / "naive.map"
        prepare(self.out, [collie, merged])
        self.row("`check`", once([self.mapc, "check", collie]))
        self.row(
            "`infer`, tp 4 against Hugging Face", once([self.mapc, "infer", collie, merged, "-o", naive, "--force"])
        )
        naive.write_text("\n".join(line.partition(", rearrange")[0] for line in naive.read_text().splitlines()))
        self.row(
            "`diff`, finding the rotary permutation", once([self.mapc, "diff", collie, merged, "--map", naive], [1])
        )

    def trainer(self) -> None:
        print("| 2.2 GB sharded over 2 ranks, flushed | Stall, seconds | Added memory per rank, MiB |\n|---|--:|--:|")
        command = [*TORCHRUN, "--nproc-per-node=2", HERE / "trainer.py", self.merged(), self.out, min(self.runs, 5)]
        printed = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
        for name, (seconds, memory) in json.loads(printed.splitlines()[-1]).items():
            self.row(name, Measurement(seconds, memory, 0, 0))
        self.expect(self.merged())

    def sync(self) -> None:
        print("| 2.2 GB from tp 2 to tp 2 | Seconds | Times `Reshard` | GB sent | Added memory per rank, MiB |")
        print("|---|--:|--:|--:|--:|")
        for ranks, where in [(4, "apart"), (2, "on the same ranks")]:
            command = [*TORCHRUN, f"--nproc-per-node={ranks}", HERE / "sync.py", self.merged(), self.runs]
            printed = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
            results = json.loads(printed.splitlines()[-1])
            for name, (seconds, memory, sent) in results.items():
                ratio = seconds / results["`Reshard`"][0]
                print(f"| {name}, {where} | {seconds:.2f} | {ratio:.1f} | {sent:.2f} | {memory:.0f} |", flush=True)

    def scale(self, jobs: Sequence[Callable[..., None]] = scale_jobs.JOBS) -> None:
        heading("At scale, on local files", self.runs)
        for job in jobs:
            job(self)

    def storage(self, jobs: Sequence[Callable[..., None]] = storage_jobs.JOBS) -> None:
        heading("On SeaweedFS, with 20 ms added to each request", self.runs)
        with serving(self.folder) as server:
            for job in jobs:
                job(self, server)

    def headline(self) -> None:
        heading("DeepSeek-V3 in block FP8, with 2 layers and 16 experts, to Megatron's `torch_dist`", self.runs)
        measure_headline(self)

    def install(self) -> None:
        print(HEADER)
        measure_install(self)


def main() -> None:
    # These come first, while the disk is empty, and leave it so. The others share their inputs.
    apart = ["large", "scale", "storage", "install", "headline"]
    groups = [*apart, "merge", "others", "encodings", "gguf", "planning", "limits", "tools", "trainer", "sync"]
    jobs = {f"scale.{job.__name__}": job for job in scale_jobs.JOBS}
    jobs |= {f"storage.{job.__name__}": job for job in storage_jobs.JOBS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(groups)}; by default all. Single jobs: {', '.join(jobs)}"
    )
    parser.add_argument("--mapc", type=Path, default=HERE.parent / "target/release/mapc")
    parser.add_argument("--folder", type=Path, help="where to keep the inputs; by default they are removed")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="time only mapc and `cp`, not the usual tools")
    args = parser.parse_args()
    if unknown := set(args.groups) - {*groups, *jobs}:
        parser.error(f"there is no group or job {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.mapc, args.folder or Path(scratch), args.runs, not args.no_peers)
        bench.folder.mkdir(exist_ok=True)
        for group in dict.fromkeys(name.partition(".")[0] for name in args.groups or groups):
            chosen = [jobs[name] for name in args.groups if name.startswith(f"{group}.")]
            if chosen and group not in args.groups:
                getattr(bench, group)(chosen)
            else:
                getattr(bench, group)()
            print()
            if group in apart and not args.folder:
                for path in list(bench.folder.iterdir()):
                    remove(path)
        remove(bench.out)


if __name__ == "__main__":
    main()
