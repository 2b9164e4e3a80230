"""The chart that `--chart` writes."""

import statistics

from benchmarks.tables import Figures, best_peer

COLOURS = {"LiteLLM": "#8c959f", "llm-server": "#0969da", "vllm-router": "#c8ced4"}
PANELS = {
    "latency": "Added p50 latency, ms (less is better)",
    "requests": "Requests a second (more is better)",
    "token_cpu": "CPU for each streamed token, µs (less is better)",
    "memory": "Idle memory, MB (less is better)",
}


def draw(figures: Figures) -> str:
    parts = ['<rect width="800" height="270" rx="8" fill="#fff"/>']
    for number, (measure, title) in enumerate(PANELS.items()):
        values = {name: statistics.median(each) for name, each in figures[measure].items() if each}
        values["LiteLLM"] = values[best_peer(figures, measure)]
        shown = {name: values[name] - (values["direct"] if measure == "latency" else 0) for name in COLOURS}
        left, top = 20 + 395 * (number % 2), 30 + 125 * (number // 2)
        parts.append(f'<text x="{left}" y="{top}" font-weight="600">{title}</text>')
        for row, (name, value) in enumerate(shown.items()):
            y, width = top + 14 + 26 * row, 220 * value / max(shown.values())
            parts += [
                f'<text x="{left}" y="{y + 14}">{name}</text>',
                f'<rect x="{left + 90}" y="{y}" width="{width:.1f}" height="19" fill="{COLOURS[name]}"/>',
                f'<text x="{left + 96 + width:.1f}" y="{y + 14}">{value:,.{1 if value < 100 else 0}f}</text>',
            ]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 270" style="font:13px sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])
