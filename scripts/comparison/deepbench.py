"""Shapes that no kernel was tuned for, drawn from the training set of Baidu's DeepBench."""

import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

from comparison import peers, rows
from comparison.page import Section, paragraph, row, verdict
from comparison.programs import Command, Programs, machine
from comparison.rows import THREADS, Row

SECTION = Section("deepbench")
SEED, DRAWN, MOST_FLOPS, TARGET = 0, 30, 50e9, 0.7

Shape = tuple[int, ...]


def training_set(header: Path, numbers: int) -> list[Shape]:
    """The first numbers of each problem, without repeats."""
    try:
        text = header.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        sys.exit(
            f"{header}: {error.strerror}; --deepbench takes a clone of baidu-research/DeepBench"
        )
    listed = text.partition("training_set")[2].partition("};")[0]
    problems = (re.findall(r"\d+", it) for it in re.findall(r"make_tuple\((.*?)\)", listed))
    return sorted({tuple(map(int, it[:numbers])) for it in problems if len(it) >= numbers})


def gemm_flops(shape: Shape) -> int:
    m, n, k = shape
    return 2 * m * n * k


def conv_flops(shape: Shape) -> int:
    """Of one pass."""
    width, height, ins, batch, outs, kw, kh, pad_w, pad_h, stride_w, stride_h = shape
    across, down = (width + 2 * pad_w - kw) // stride_w, (height + 2 * pad_h - kh) // stride_h
    return 2 * batch * (across + 1) * (down + 1) * outs * ins * kw * kh


def draw(clone: Path) -> tuple[list[Shape], list[Shape]]:
    """The GEMMs and the convs."""
    drawn = []
    for name, numbers, flops in [("gemm", 3, gemm_flops), ("conv", 11, conv_flops)]:
        header = clone / f"code/kernels/{name}_problems.h"
        shapes = [it for it in training_set(header, numbers) if flops(it) < MOST_FLOPS]
        if len(shapes) < DRAWN:
            sys.exit(
                f"{header} has {len(shapes)} training problems that are small enough, not {DRAWN}"
            )
        drawn.append(sorted(random.Random(SEED).sample(shapes, DRAWN)))
    return drawn[0], drawn[1]


def conv(shape: Shape, folder: Path, threads: int) -> Row:
    width, height, ins, batch, outs, kw, kh, pad_w, pad_h, stride_w, stride_h = shape
    name = "x".join(map(str, shape))
    model = folder / f"{name}.toml"
    model.write_text(
        f'input = [{ins}, {height}, {width}]\nloss = "mse"\n[[layer]]\ntype = "conv2d"\n'
        f"out_channels = {outs}\nkernel_size = [{kh}, {kw}]\npadding = [{pad_h}, {pad_w}]\n"
        f"stride = [{stride_h}, {stride_w}]\n"
    )
    # A layer that reads pixels or a spectrogram is its network's first, and needs no such gradient.
    passes = ["--input-gradient"] if ins > 3 else []
    job: Command = ["conv", "--model", model, "--batch", batch, "--threads", threads, *passes]
    work = f"{batch}×{ins}×{height}×{width} to {outs}, {kh}×{kw}, stride {stride_h}, pad {pad_h}"
    theirs = [*job, *rows.peer_runs(3 * conv_flops(shape))]
    return Row(f"conv-{threads}-{name}", work, threads, "PyTorch", TARGET, ["bench", *job], theirs)


def section(results: list[list[peers.Result]]) -> str:
    """`results` has a list for each number of threads, with the GEMMs first."""
    lines = [row("", "threads", "least", "median", "most", "the slowest", "target")]
    lines.append("|---|--:|--:|--:|--:|---|---|")
    for kind, part in [("GEMMs", slice(DRAWN)), ("convs", slice(DRAWN, None))]:
        for threads, measured in zip(THREADS, results, strict=True):
            worst = min(measured[part], key=lambda it: it.ratio)
            ratios = [it.ratio for it in measured[part]]
            speeds = (f"{it(ratios):.2f}×" for it in (min, statistics.median, max))
            target = verdict(worst.ratio, TARGET)
            lines.append(row(f"{DRAWN} {kind}", str(threads), *speeds, worst.row.work, target))
    rounds = len(results[0][0].ours)
    return "\n".join([*lines, "", paragraph(f"{machine()}. Seed: {SEED}. Rounds: {rounds}.")])


def compare(docs: Path, shapes: tuple[list[Shape], list[Shape]], rounds: int) -> bool:
    programs, results = Programs(mpi=False), []
    with tempfile.TemporaryDirectory() as folder:
        for threads in THREADS:
            drawn = [rows.gemm((m, n, k), "f32", threads, TARGET) for m, n, k in shapes[0]]
            drawn += [conv(shape, Path(folder), threads) for shape in shapes[1]]
            results.append([peers.time_row(it, programs, rounds) for it in drawn])
    SECTION.publish(docs, section(results))
    return all(it.is_met for measured in results for it in measured)
