"""What a soak measured. The terminal also shows what is required of each figure."""

from dataclasses import dataclass

from benchlib.report import hardware, publish, table
from harness import ROOT

PAGE = ROOT / "docs/testing.md"
MIB = 1 << 20

# A soak in which one of these never happened has not shown what it claims to.
EVENTS = (
    "refused",
    "cancelled",
    "past their deadline",
    "dropped connections",
    "stalled readers",
    "malformed",
    "bad bodies",
    "half-sent requests",
    "HTTP disconnects",
    "reloads",
    "batches out of memory",
    "preemptions",
    "expired sequences",
    "recording files",
)
# The server may have finished these before it heard that their client had gone.
ABANDONED = ("cancelled", "past their deadline", "dropped connections", "HTTP disconnects")


@dataclass
class Figures:
    """Rates are in average cases a second."""

    minutes: float
    counts: dict
    crashed: bool = False
    peak: float = 0
    offered: float = 0
    served: float = 0
    generator_cores: float = 0
    probes: int = 0
    failed_probes: int = 0
    slowest_probe_seconds: float = 0
    baseline_bytes: int = 0
    active_bytes: int = 0
    left_over: int = 0
    counted_ok: int = 0
    recording: bool = False
    middle_resident_bytes: float = 0
    last_resident_bytes: float = 0


def rows(f):
    """Each is a figure's name, its value, what is required, and whether that was met."""

    def none(name, count):
        return name, f"{count:,}", "0", count == 0

    answered = f.counts["answered"]
    most_ok = answered + sum(f.counts[what] for what in ABANDONED)
    drift = f.last_resident_bytes / f.middle_resident_bytes - 1
    resident = (
        f"{f.last_resident_bytes / MIB:.1f} against {f.middle_resident_bytes / MIB:.1f} MiB: {drift:+.1%}"
    )
    missing = [what for what in EVENTS if not f.counts[what]]

    def of_peak(name, rate, least):
        return (
            name,
            f"{rate:.1f}: {rate / f.peak:.1%} of {f.peak:.1f}",
            f"≥ {least:.0%}",
            rate >= least * f.peak,
        )

    return [
        none("Crashes and panics", int(f.crashed)),
        none("Wrong answers", f.counts["wrong answer"]),
        none("Unexpected errors", f.counts["unexpected error"]),
        none("Requests that did not end exactly once", f.counts["not ended once"] + f.left_over),
        (
            "Successes by the server's count",
            f"{f.counted_ok:,}, against {answered:,} to {most_ok:,} by the clients'",
            "in that range",
            answered <= f.counted_ok <= most_ok,
        ),
        of_peak("Cases offered a second, against the peak", f.offered, 2),
        of_peak("Cases served a second, against the peak", f.served, 0.9),
        none(f"Failed probes, of {f.probes:,}", f.failed_probes),
        ("Slowest probe", f"{f.slowest_probe_seconds * 1e3:.0f} ms", "≤ 1 s", f.slowest_probe_seconds <= 1),
        (
            "Active bytes afterwards",
            f"{f.active_bytes:,}, against {f.baseline_bytes:,} before",
            "the same",
            f.active_bytes == f.baseline_bytes,
        ),
        ("Resident memory, last third against the one before", resident, "within 2%", abs(drift) <= 0.02),
        ("Still recording", "yes" if f.recording else "no", "yes", f.recording),
        ("Faults that never happened", ", ".join(missing) or "none", "none", not missing),
    ]


def conclude(figures, *, full_run):
    """Prints the results, publishes those of a full run, and returns the exit code."""
    judged = rows(figures)
    cells = [[*row[:3], "met" if row[3] else "**missed**"] for row in judged]
    events = "; ".join(
        f"{what} {figures.counts[what]:,}" for what in ("answered", *EVENTS, "reloads without room")
    )
    notes = (
        f"{figures.minutes:g} minutes of overload on {hardware()}. "
        f"The clients took {figures.generator_cores:.2f} of a core.\nIn the whole run: {events}."
    )
    print(table(["Figure", "Measured", "Required", "Result"], cells), notes, sep="\n\n", flush=True)
    if full_run:
        publish("soak", f"{table(['Figure', 'Measured'], [row[:2] for row in judged])}\n\n{notes}", PAGE)
    return int(not all(row[3] for row in judged))
