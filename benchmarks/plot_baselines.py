"""The README's plot of accuracy against latency.

python benchmarks/plot_baselines.py docs/baselines.svg < SCORES

Each line of SCORES is a JSON object with `model`, `ap`, `ms` and `runtime`, which is "fyolo" or "OpenVINO".
"""

import json
import sys

from matplotlib import rc_context
from matplotlib.figure import Figure

COLORS = {"fyolo": "#d6452b", "OpenVINO": "#4a5568"}
LINE_HEIGHT = 1.3  # of a label, in points of AP


def main(output_path: str) -> None:
    figure = Figure(figsize=(5.6, 3.5), layout="constrained")
    axes = figure.subplots()
    rows = [json.loads(line) for line in sys.stdin]
    for runtime, color in COLORS.items():
        points = sorted((row["ap"], row["ms"], row["model"]) for row in rows if row["runtime"] == runtime)
        axes.plot([ms for _, ms, _ in points], [ap for ap, _, _ in points], "o", color=color, label=f"on {runtime}")
        label_ap = 0.0
        for ap, ms, name in points:
            label_ap = max(ap, label_ap + LINE_HEIGHT)
            axes.annotate(name, (ms + 0.8, label_ap - LINE_HEIGHT / 2), color=color)
    axes.legend(loc="lower right")
    axes.set_ylim(10, 1.15 * max(row["ap"] for row in rows))
    axes.set(xlabel="ms from frame to boxes, on one core", ylabel="COCO AP")
    axes.set_xlim(0, 1.3 * max(row["ms"] for row in rows))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fyolo"}):
        figure.savefig(output_path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
