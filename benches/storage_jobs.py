"""The group `storage`: a real S3 server, with 20 ms added to each request. Counts are the proxy's, from one run."""

from pathlib import Path
from typing import TYPE_CHECKING

from measure import observed, once, remove
from s3_server import BUCKET, Server
from targets import best_in_turn, figures, generated, row, script, size_of

if TYPE_CHECKING:
    from run import Bench

FSDP_RANKS = 16


def fsdp(bench: "Bench") -> Path:
    model = generated(bench, "deep_llama")
    return bench.made(f"fsdp-{FSDP_RANKS}", lambda out: script("many_ranks.py", "sharded", out, model, FSDP_RANKS))


def uploaded(server: Server, folder: Path) -> str:
    """Its address. The proxy's counts start from here."""
    once(server.direct.rclone("copy", "--size-only", folder, f"s3:{BUCKET}/{folder.name}"))
    server.counts()
    return f"s3://{BUCKET}/{folder.name}"


def expect_as_from_folder(bench: "Bench", source: Path, options: list[object]) -> None:
    answer = bench.folder / "answer"
    once([bench.mapc, "convert", source, "-o", answer, "--force", "--no-sync", *options])
    once(["diff", "--recursive", "--brief", bench.out, answer])
    remove(answer)


def split(bench: "Bench", server: Server) -> None:
    source, options = generated(bench, "wide_llama"), ["--to", "megatron", "--tp", 8]
    command = [bench.mapc, "convert", uploaded(server, source), "-o", f"s3://{BUCKET}/out", *options]
    result = once(server.delayed.client(command))
    counts = server.counts()
    remove(bench.out)
    once(server.direct.rclone("move", f"s3:{BUCKET}/out", bench.out))
    expect_as_from_folder(bench, source, options)
    row(
        f"S3 to S3 at tp 8, {size_of(source) / 1e9:.1f} GB",
        f"fetched {counts['bytes_down'] / size_of(source):.2f} times "
        f"({counts['requests']:,} requests, {result.seconds:.1f} s in one run)",
        "1.25 times",
    )


def load(bench: "Bench", server: Server) -> None:
    """One layer's attention has few enough rows to be fetched one by one, and whole layers have not."""
    for kind, title in [
        ("wide_llama", "A rank's `load` from S3 at tp 8, with columns of 24,576 rows"),
        ("wide_attention", "... with columns of 4,096 rows"),
    ]:
        source = generated(bench, kind)
        command = script("with_numpy.py", "load_llama", uploaded(server, source), source)
        result = figures(observed(server.delayed.client(command))[1])
        counts = server.counts()
        row(
            f"{title}, for a share of {result['share_bytes'] / 1e6:.0f} MB",
            f"fetched {counts['bytes_down'] / result['share_bytes']:.2f} times "
            f"({counts['requests']:,} requests, {result['seconds']:.1f} s in one run)",
            "1.25 times",
        )


def opening(bench: "Bench", server: Server) -> None:
    address = uploaded(server, fsdp(bench))
    remove(bench.out)
    result = once(server.delayed.client([bench.mapc, "convert", address, "--to", "hf", "-o", bench.out, "--dry-run"]))
    counts = server.counts()
    row(
        f"Opening a DCP in S3, with {FSDP_RANKS} files of 291 chunks",
        f"{counts['requests'] / FSDP_RANKS:.1f} requests for each file "
        f"({counts['bytes_down'] / 1e6:.1f} MB, {result.seconds:.1f} s in one run)",
        "a few",
    )


def against_rclone(bench: "Bench", server: Server, job: str, source: Path, options: list[object]) -> None:
    """rclone does not flush, so neither does mapc. By default it checks each file's MD5, which is slow on few cores."""
    command = [bench.mapc, "convert", uploaded(server, source), "-o", bench.out, "--no-sync", *options]
    rclone = server.delayed.rclone("copy", f"s3:{BUCKET}/{source.name}", bench.out)
    commands = [rclone, [*rclone, "--ignore-checksum"], server.delayed.client(command)]
    copy, unchecked, result = best_in_turn(bench, commands, [])
    expect_as_from_folder(bench, source, options)
    row(
        f"From S3 to a folder: {job}, {size_of(source) / 1e9:.1f} GB",
        f"{result.seconds / copy.seconds:.2f} times `rclone copy` ({result.seconds:.2f} s and {copy.seconds:.2f} s)",
        "1.25 times",
    )
    ratio = f"{result.seconds / unchecked.seconds:.2f} times (rclone {unchecked.seconds:.2f} s)"
    row("... against `rclone copy --ignore-checksum`", ratio)


def shards(bench: "Bench", server: Server) -> None:
    source, options = generated(bench, "wide_llama"), ["--to", "megatron", "--tp", 4]
    against_rclone(bench, server, "3 safetensors files to Megatron at tp 4", source, options)


def dcp(bench: "Bench", server: Server) -> None:
    against_rclone(bench, server, f"a DCP of {FSDP_RANKS} ranks to Hugging Face", fsdp(bench), ["--to", "hf"])
    bench.expect(generated(bench, "deep_llama"))


JOBS = [split, load, opening, shards, dcp]
