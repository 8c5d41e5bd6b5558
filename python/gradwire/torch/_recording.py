"""gradwire's analysis, over the steps of all ranks."""

from collections.abc import Callable
from ctypes import c_char_p, c_uint32, c_uint64
from typing import Any

from .. import _abi
from .._library import Handle, encode
from ._timeline import Label, Step

COLLECTIVE = (_abi.PHASE_COMMUNICATION, _abi.PHASE_REPLICATION)


class Recording:
    def __init__(self, ranks: int, layers: list[_abi.ProfileLayer]) -> None:
        self._handle = Handle("profile")
        self._handle.call("profile_start", ranks, _abi.AUDIENCE_PYTORCH)
        self._layers = {it.name: self._number("profile_add_layer", it) for it in layers}
        self._labels: dict[Label, int] = {(): 0}
        self._origin: int | None = None
        self.steps = 0

    def add(self, ranks: list[Step]) -> None:
        if self._origin is None:
            self._origin = min(step.start for step in ranks)
        origin = self._origin
        # Where ranks made different calls, none can be matched with another's.
        are_matched = len({sum(it.phase in COLLECTIVE for it in step.spans) for step in ranks}) == 1
        steps = []
        for step in ranks:
            spans = (_abi.Span * len(step.spans))()
            for to, (start, end, phase, label, sent) in zip(spans, step.spans, strict=True):
                to.start, to.end, to.bytes = start - origin, end - origin, sent
                to.phase = phase if are_matched or phase not in COLLECTIVE else _abi.PHASE_WAITING
                to.label = self._label(label)
            steps.append(
                _abi.RankStep(step.start - origin, step.end - origin, 0, spans, len(spans))
            )
        self.steps += 1
        loss, listed = (
            sum(it.loss for it in ranks) / len(ranks),
            (_abi.RankStep * len(steps))(*steps),
        )
        self._handle.call("profile_add_step", self.steps, loss, listed, len(steps))

    def findings(self) -> list[dict[str, Any]]:
        analysis, finding, findings = _abi.Analysis(), _abi.Finding(), []
        self._handle.call("profile_analyze", analysis)
        for index in range(analysis.findings):
            self._handle.call("profile_finding", index, finding)
            kind, message = finding.kind.decode(), finding.message.decode()
            details = DETAILS[kind](finding) if kind in DETAILS else {}
            findings.append({"kind": kind, **details, "share": finding.share, "message": message})
        return findings

    def report(self, title: str, subtitle: str, warning: str | None) -> bytes:
        html, words = c_char_p(), (encode(title), encode(subtitle), warning and encode(warning))
        self._handle.call("profile_report", *words, html)
        return html.value or b""

    def trace(self) -> bytes:
        json = c_char_p()
        self._handle.call("profile_trace", json)
        return json.value or b""

    def _number(self, call: str, *arguments: object) -> int:
        label = c_uint32()
        self._handle.call(call, *arguments, label)
        return label.value

    def _label(self, label: Label) -> int:
        if label not in self._labels:
            # Another rank's model may have layers that this one's lacks.
            sized = ((self._layers.get(encode(name)), size) for name, size in label)
            known = {layer: max(size, 1) for layer, size in sized if layer}
            count = len(known)
            if count <= 1:
                self._labels[label] = next(iter(known), 0)
            else:
                layers, sizes = (c_uint32 * count)(*known), (c_uint64 * count)(*known.values())
                self._labels[label] = self._number("profile_add_bucket", layers, sizes, count)
        return self._labels[label]


# The fields of each kind, as in the command's JSON.
DETAILS: dict[str, Callable[[_abi.Finding], dict[str, Any]]] = {
    "communication": lambda it: {
        "layer": it.layer and it.layer.decode(),
        "bound": "latency" if it.is_latency_bound else "bandwidth",
    },
    "straggler": lambda it: {"rank": None if it.rank < 0 else it.rank},
    "periodic_spike": lambda it: {"period": it.period, "phase": it.phase and it.phase.decode()},
    "replication": lambda it: {"bytes": it.bytes},
}
