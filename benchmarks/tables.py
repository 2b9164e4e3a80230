"""The tables of `make bench`, as docs/performance.md has them."""

import statistics
from collections.abc import Callable

from benchmarks.load import with_spread

Figures = dict[str, dict[str, list[float]]]  # measure -> system -> one value for each repeat

UNITS = {
    "latency": "p50 latency, one client, ms",
    "requests": "Requests a second, 32 clients",
    "hits": "Cache hits a second, 32 clients",
    "token_cpu": "CPU for each streamed token, 64 streams, µs",
    "gap": "p99 gap between tokens, 64 streams, ms",
    "saturated": "Tokens a second, 8 saturated slots",
    "real": "Tokens a second, real llama-server",
    "memory": "Idle memory, RSS, MB",
    "pss": "Idle memory, PSS, MB",
}


def show(title: str, columns: list[str], rows: dict[str, list[str]]) -> None:
    if rows:
        print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def cell(values: list[float]) -> str:
    return with_spread(values) if any(values) else ""


def show_figures(figures: Figures, names: list[str]) -> None:
    rows = {unit: [cell(figures[measure][name]) for name in names] for measure, unit in UNITS.items()}
    show("Median (least to most)", names, {unit: cells for unit, cells in rows.items() if any(cells)})


def best_peer(figures: Figures, measure: str) -> str:
    """LiteLLM's best number of processes for speed, and one process for memory."""
    names = [name for name in ("LiteLLM x1", "LiteLLM x2") if figures[measure][name]]
    if measure in ("memory", "pss") or not names:
        return "LiteLLM x1"
    best = max if measure == "requests" else min
    return best(names, key=lambda name: statistics.median(figures[measure][name]))


def show_ratios(figures: Figures, names: list[str]) -> None:
    """Each ratio is taken within one repeat, since the machine's speed drifts between them."""

    def row(formula: Callable[..., float], *operands: tuple[str, str]) -> list[str]:
        """An operand is a measure and a system, or '' for that of the column."""
        columns = [[figures[measure][whose or name] for measure, whose in operands] for name in names]
        return [cell([formula(*repeat) for repeat in zip(*series, strict=False)]) for series in columns]

    def beside_peer(measure: str) -> tuple[tuple[str, str], ...]:
        return (measure, ""), (measure, best_peer(figures, measure))

    def times_less(measure: str) -> list[str]:
        return row(lambda own, peer: peer / own, *beside_peer(measure))

    names = [name for name in names if name != "direct" and not name.startswith("LiteLLM")]
    added = row(
        lambda own, peer, bare: (peer - bare) / (own - bare), *beside_peer("latency"), ("latency", "direct")
    )
    faster = row(lambda own, peer: own / peer, *beside_peer("requests"))
    gap = row(lambda own, bare: own - bare, ("gap", ""), ("gap", "direct"))
    busy = row(lambda own, bare: 100 * own / bare, ("saturated", ""), ("saturated", "direct"))
    real = row(lambda own, bare: 100 * own / bare, ("real", ""), ("real_direct", ""))
    working = row(lambda own, bare: 100 * own / bare, ("real_busy", ""), ("real_busy_direct", ""))
    rows = {
        "Added p50 latency: times less than LiteLLM's": ["5", "10", *added],
        "Requests a second: times LiteLLM's": ["5", "10", *faster],
        "CPU for each streamed token: times less than LiteLLM's": ["5", "10", *times_less("token_cpu")],
        "Added to the p99 gap between tokens, ms": ["10 at most", "", *gap],
        "Tokens a second through saturated slots: % of direct": ["97", "99", *busy],
        "Tokens a second on llama-server: % of direct": ["95", "99", *real],
        "The same, for the share of the time that it computes": ["", "", *working],
        "Idle memory, RSS: times less than LiteLLM's": ["2", "3", *times_less("memory")],
        "The same, by PSS": ["", "", *times_less("pss")],
    }
    measured = {label: cells for label, cells in rows.items() if any(cells[2:])}
    show("Median (least to most)", ["Target", "Aim", *names], measured)
