"""Figures. None of them needs a display."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..atomic import atomic_file
from ..audio.samples import Samples
from .report import COLUMNS, SEQUENCE_COSTS
from .residuals import COSINE_EDGES

_CURVE_STYLES = {
    "joint": ("LACE, joint", "#0072B2", "o-"),
    "dp": ("LACE, the paper's DP", "#009E73", "s-"),
    "single": ("single compression", "#CC79A7", "v-"),
    "plain": ("plain RVQ", "#E69F00", "^--"),
    "opus": ("Opus", "#555555", "x:"),
}


def save_figure(figure: Figure, path: Path, overwrite: bool = False) -> None:
    """Write a figure in the format of the path's suffix."""
    with atomic_file(path, overwrite) as partial:
        figure.savefig(partial, dpi=130, format=path.suffix[1:].lower() or "png")


def plot_segments(audio: Samples, sampling_rate: int, durations: torch.Tensor, frame_rate: float) -> Figure:
    """A spectrogram of `(samples,)` audio, above each layer's segments from `(layers, segments)` durations."""
    seconds = len(audio) / sampling_rate
    longest = int(durations.max())
    size = (min(max(10, 3 * seconds), 60), 4 + 0.12 * len(durations))
    figure = Figure(figsize=size, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 0.5 + 0.12 * len(durations)])

    window = torch.hann_window(512)
    spectra = torch.stft(torch.from_numpy(audio), 512, window=window, pad_mode="constant", return_complex=True)
    decibels = 20 * (spectra.abs() + 1e-9).log10().numpy()
    extent = (0, seconds, 0, sampling_rate / 2000)
    top.imshow(decibels, "magma", origin="lower", aspect="auto", extent=extent, vmin=float(decibels.max()) - 80)
    top.set(ylabel="kHz")

    for layer, row in enumerate(durations.cpu().numpy(), 1):
        lengths = row[row > 0]
        edges = np.concatenate([[0], lengths.cumsum()]) / frame_rate
        mesh = bottom.pcolormesh(
            edges, [layer - 0.5, layer + 0.5], lengths[None], vmin=0.5, vmax=longest + 0.5, edgecolors="white", lw=0.4
        )
        mesh.set_cmap(mesh.cmap.resampled(longest))
    bottom.set(xlabel="seconds", ylabel="layer", xlim=(0, seconds), ylim=(len(durations) + 0.5, 0.5))
    bottom.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(mesh, ax=bottom, label="frames", pad=0.01, ticks=MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_rate_quality(points: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Figure 3, from results named `curve@kbps`: a panel for each metric that was measured."""
    metrics = _measured(points)
    height = math.ceil(len(metrics) / 3)
    width = math.ceil(len(metrics) / height)
    figure = Figure(figsize=(4.6 * width, 3.6 * height), layout="constrained")
    for position, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(height, width, position)
        _plot_curves(axes, points, _CURVE_STYLES, "bitrate", metric)
    axes.legend(frameon=False)
    return figure


def plot_steps(points: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each metric against the aligned steps of the `curve@rate-γ` points, and against the segments of the others."""
    metrics = _measured(points)
    figure = Figure(figsize=(3.6 * len(metrics), 6.2), layout="constrained")
    styles = {"ours": ("LACE, ours", *_CURVE_STYLES["joint"][1:])}
    styles |= {curve: _CURVE_STYLES[curve] for curve in ("dp", "single", "plain")}
    for panels, cost in zip(figure.subplots(2, len(metrics), squeeze=False), SEQUENCE_COSTS, strict=True):
        sweep = {name: each for name, each in points.items() if ("@rate" in name) == (cost == "steps")}
        for axes, metric in zip(panels, metrics, strict=True):
            _plot_curves(axes, sweep, styles, cost, metric)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(styles), frameon=False)
    return figure


def plot_residual_similarity(densities: Mapping[int, list[float]]) -> Figure:
    """Figure 4, from `residual_similarity`."""
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for layer, density in densities.items():
        axes.stairs(density, COSINE_EDGES, fill=True, alpha=0.5, label=f"layer {layer}")
    axes.set(xlabel="cosine between neighbouring frames of the residual", ylabel="density")
    axes.legend(frameon=False)
    return figure


def plot_quantization_errors(errors: Mapping[str, Mapping[float, list[float]]]) -> Figure:
    """Figure 5, from `quantization_errors`."""
    figure = Figure(figsize=(9.2, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for method, by_rate in errors.items():
        middle = min(by_rate, key=lambda rate: abs(rate - 0.5))
        left.semilogy(list(by_rate), [by_layer[-1] for by_layer in by_rate.values()], "o-", markersize=4)
        right.semilogy(range(1, len(by_rate[middle]) + 1), by_rate[middle], label=method)
    left.set(xlabel="compression rate, with all layers", ylabel="mean squared error")
    right.set(xlabel=f"layers used, at rate {middle:g}")
    for axes in (left, right):
        axes.grid(alpha=0.3, which="both")
    right.legend(frameon=False)
    return figure


def _plot_curves(axes: Axes, points: Mapping[str, Any], styles: Mapping[str, Sequence[str]], x: str, y: str) -> None:
    for curve, (label, colour, style) in styles.items():
        rows = [results["metrics"] for name, results in points.items() if name.partition("@")[0] == curve]
        values = np.array([(row[x]["value"], row[y]["value"]) for row in rows], dtype=float).reshape(-1, 2)
        axes.plot(COLUMNS[x].scale * values[:, 0], values[:, 1], style, color=colour, label=label, markersize=4)
    axes.set(xlabel=COLUMNS[x].heading, ylabel=COLUMNS[y].heading)
    axes.grid(alpha=0.3)


def _measured(points: Mapping[str, Mapping[str, Any]]) -> list[str]:
    setup = next(iter(points.values()))["setup"]
    metrics = [name for name in COLUMNS if name in setup["scorers"]]
    if not metrics:
        raise ValueError("None of the metrics is available, so there is nothing to plot.")
    return metrics
