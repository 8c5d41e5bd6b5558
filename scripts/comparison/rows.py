"""What is compared with which peer, and the targets."""

from dataclasses import dataclass
from typing import Literal

from comparison.programs import TIMED_STEPS, WARMUP_STEPS, Command, ModelFile

Peer = Literal["PyTorch", "PyTorch DDP", "Open MPI", "two lone runs"]

THREADS = (1, 2)
GEMMS = [(512, 512, 512), (2048, 2048, 2048), (1000, 999, 1001), (4, 1024, 131072)]
# Each model's batch, and the targets for its step in f32 and in bf16.
MODELS = {"discriminator": (1, 1.5, 1.2), "vgg19": (32, 1.5, 1.2), "resnet34": (32, 1.3, 1.1)}
TITLES = {"discriminator": "Discriminator", "vgg19": "VGG19", "resnet34": "ResNet-34"}
# With fewer operations than this for each byte, memory bounds a product.
LEAST_INTENSITY = 8
# Of a long kernel, as in `gradwire bench`.
FEWEST_RUNS = 3


@dataclass(frozen=True)
class Bound:
    """The peak that limits some work, and how much of the work there is."""

    kind: str
    threads: int
    # In bytes. Operations are counted by `gradwire bench`.
    amount: int | None = None


@dataclass(frozen=True)
class Row:
    """One comparison. `target` is the least speed of gradwire, as a multiple of the peer's."""

    name: str
    work: str
    threads: int
    peer: Peer
    target: float
    arguments: Command
    peer_arguments: Command
    bound: Bound | None = None

    @property
    def is_bf16(self) -> bool:
        return "bf16" in self.arguments


def peer_runs(flops: float) -> Command:
    """About half a second's worth, so that a short job is as warm on one side as on the other."""
    steps = min(max(int(5e10 / flops), FEWEST_RUNS), 500)
    return ["--steps", steps, "--warmup", max(steps // 4, 2)]


def gemm(shape: tuple[int, int, int], dtype: str, threads: int, target: float) -> Row:
    m, n, k = shape
    job: Command = ["gemm", "--shape", f"{m},{n},{k}", "--dtype", dtype, "--threads", threads]
    flops, size = 2 * m * n * k, (m * k + n * k + m * n) * (4 if dtype == "f32" else 2)
    bound = (
        Bound("read", threads, size) if flops < LEAST_INTENSITY * size else Bound(dtype, threads)
    )
    name, work = f"gemm-{threads}-{dtype}-{m}x{n}x{k}", f"GEMM {m}×{n}×{k}, {dtype}"
    theirs = [*job, *peer_runs(max(flops, LEAST_INTENSITY * size))]
    return Row(name, work, threads, "PyTorch", target, ["bench", *job], theirs, bound)


def convs(model: str, threads: int) -> Row:
    job: Command = ["conv", "--model", ModelFile(model), "--batch", MODELS[model][0]]
    job = [*job, "--threads", threads]
    name, work = f"conv-{threads}-{model}", f"{TITLES[model]}'s convs, f32"
    theirs = [*job, "--steps", FEWEST_RUNS, "--warmup", 2]
    return Row(name, work, threads, "PyTorch", 1.3, ["bench", *job], theirs, Bound("f32", threads))


def training(model: str, dtype: str, ranks: int, threads: int) -> tuple[Command, Command]:
    """Each side's arguments. The peer always takes Adam's steps."""
    job: Command = ["--model", ModelFile(model), "--batch", ranks * MODELS[model][0]]
    job = [*job, "--dtype", dtype, "--ranks", ranks, "--threads", threads]
    adam: Command = ["--optimizer", "adam", "--lr", "1e-5", "--weight-decay", 0]
    return (
        ["train", *job, *adam, "--steps", WARMUP_STEPS + TIMED_STEPS],
        ["step", *job, "--warmup", WARMUP_STEPS, "--steps", TIMED_STEPS],
    )


def step(model: str, dtype: str, threads: int) -> Row:
    name, work = f"step-{threads}-{dtype}-{model}", f"{TITLES[model]}'s step, {dtype}"
    target = MODELS[model][1 if dtype == "f32" else 2]
    return Row(name, work, threads, "PyTorch", target, *training(model, dtype, 1, threads))


def two_ranks(model: str, over_ddp: float) -> list[Row]:
    (ours, ddp), (alone, _) = training(model, "f32", 2, 1), training(model, "f32", 1, 1)
    work = f"{TITLES[model]} on 2 ranks"
    return [
        Row(f"ranks-{model}-ddp", work, 1, "PyTorch DDP", over_ddp, ours, ddp),
        Row(f"ranks-{model}-alone", work, 1, "two lone runs", 0.9, ours, alone),
    ]


def all_reduce(label: str, size: int, target: float) -> Row:
    name = f"all-reduce-{label.replace(' ', '').lower()}"
    ours: Command = ["bench", "all-reduce", "--bytes", size, "--ranks", 2, "--threads", 1]
    # Smaller buffers stay in the caches.
    bound = Bound("rewrite", 2, 2 * size) if size >= 64 << 20 else None
    return Row(name, f"All-reduce of {label}", 1, "Open MPI", target, ours, [size], bound)


def all_rows() -> list[Row]:
    dtypes = ("f32", "bf16")
    return [
        *(gemm(shape, dtype, n, 1.0) for dtype in dtypes for shape in GEMMS for n in THREADS),
        *(convs(model, n) for model in MODELS for n in THREADS),
        *(step(model, dtype, n) for dtype in dtypes for model in MODELS for n in THREADS),
        *two_ranks("vgg19", 1.6),
        *two_ranks("resnet34", 1.4),
        all_reduce("4 KiB", 4096, 1.0),
        *(all_reduce(f"{mib} MiB", mib << 20, 3.0) for mib in (1, 8, 64, 512)),
    ]
