"""Runs the `gradwire` command as a script would."""

import json
import os
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]

Layer = dict[str, Any]

# Only a hang takes this long.
TIMEOUT_SECONDS = 900


def toml(value):
    """A value as inline TOML, whose scalars JSON spells the same way."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def as_flags(options):
    """`weight_decay=0.1` becomes `--weight-decay 0.1`, and `no_shuffle=True` a bare flag."""
    for name, value in options.items():
        if value is None:
            continue
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def all_layers(layers: list[Layer], prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Each layer at any depth, after its name."""
    for position, layer in enumerate(layers):
        name = layer.get("name", f"{prefix}{position}")
        yield name, layer
        for branch in ("body", "shortcut"):
            yield from all_layers(layer.get(branch, []), f"{name}.{branch}.")


def trained_layers(spec: dict[str, Any]) -> dict[str, str]:
    """The name and type of each layer that has parameters."""
    kinds = {name: layer["type"] for name, layer in all_layers(spec["layer"])}
    return {name: it for name, it in kinds.items() if it in ("conv2d", "linear", "batch_norm2d")}


@dataclass
class Run:
    """What a command printed with `--json`."""

    events: list[dict]
    stderr: str = ""

    def all(self, kind):
        return [event for event in self.events if event["event"] == kind]

    @property
    def start(self):
        (start,) = self.all("start")
        return start

    @property
    def losses(self):
        return [step["loss"] for step in self.all("step")]

    @property
    def summary(self):
        return self.events[-1]

    @property
    def modes(self) -> dict[str, str]:
        return {entry["layer"]: entry["sync"] for entry in self.summary["plan"]}


@dataclass
class Gradwire:
    """The command, and a folder for its files."""

    binary: Path
    folder: Path
    # Without one, the command chooses.
    device: str | None = "cpu"
    # A command that runs it, such as the simulator's.
    wrapper: tuple[str, ...] = ()
    # Whether that starts several ranks.
    is_launched: bool = False

    def pinned(self, command: str, options: dict[str, Any]) -> dict[str, Any]:
        """Several ranks would time the machine and train as that suggests, so they are given a plan
        of plain all-reduce. A test that names `sync` or `plan`, even as `None`, is left alone."""
        is_group = self.is_launched or options.get("ranks", 1) > 1
        if command != "train" or not is_group or options.keys() & {"sync", "plan"}:
            return options
        model = options.get("model", "discriminator")
        text = model.read_text() if isinstance(model, Path) else builtin_source(model)
        layers = trained_layers(tomllib.loads(text))
        return options | {"plan": self.plan_file(dict.fromkeys(layers, "dense"))}

    def arguments(self, command: str, **options: object) -> list[str]:
        options = ({"device": self.device} if self.device else {}) | self.pinned(command, options)
        return [*self.wrapper, str(self.binary), *command.split(), *as_flags(options), "--json"]

    def attempt(self, command, **options):
        """The finished process, whatever its status."""
        arguments = self.arguments(command, **options)
        return subprocess.run(
            arguments, cwd=self.folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    def run(self, command, **options):
        result = self.attempt(command, **options)
        assert result.returncode == 0, f"{' '.join(result.args)}\n{result.stderr}"
        run = Run([json.loads(line) for line in result.stdout.splitlines()], result.stderr)
        assert run.summary["event"] == "summary"
        return run

    def train(self, **options):
        """The run, and the weights that it saved."""
        path = self.folder / "trained.safetensors"
        return self.run("train", save=path, **options), take(path)

    def predict(self, **options):
        path = self.folder / "output.safetensors"
        self.run("predict", out=path, **options)
        return take(path)["output"]

    def model_file(self, spec):
        path = self.folder / "model.toml"
        path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in spec.items()))
        return path

    def plan_file(self, modes: dict[str, str], scatter_from: int | None = None) -> Path:
        """A new file each time, since a rank may be reading the last."""
        layers = [{"layer": layer, "sync": mode} for layer, mode in modes.items()]
        with tempfile.NamedTemporaryFile(
            "w", dir=self.folder, suffix=".json", delete=False
        ) as file:
            json.dump({"plan": layers, "scatter_from": scatter_from}, file)
        return Path(file.name)

    def tensor_file(self, name, tensors):
        path = self.folder / f"{name}.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
        return path


def take(path):
    """Reads a file of tensors and removes it, so that it cannot pass for another run's."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def find_binary():
    path = Path(os.environ.get("GRADWIRE_BIN", ROOT / "target/debug/gradwire")).resolve()
    assert path.is_file(), f"{path} is missing: run `cargo build`, or set GRADWIRE_BIN"
    return path


@cache
def builtin_source(name: str) -> str:
    return subprocess.check_output([find_binary(), "model", name], text=True)
