"""What a soak measured, and the table that holds it against what is required."""

from dataclasses import dataclass

from harness import ROOT
from rig.report import hardware, publish, table

PAGE = ROOT / "docs/testing.md"
MIB = 1 << 20

# A soak in which one of these never happened has not shown what it claims to.
TRIALS = (
    "refused",
    "cancelled",
    "past their deadline",
    "dropped connections",
    "stalled readers",
    "malformed",
    "reloads",
    "batches out of memory",
    "preemptions",
    "expired sequences",
    "recording files",
)
# The server may have finished these before it heard that their client had gone.
ABANDONED = ("cancelled", "past their deadline", "dropped connections")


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
    untried = [what for what in TRIALS if not f.counts[what]]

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
            f"{f.counted_ok:,}",
            f"{answered:,} to {most_ok:,}",
            answered <= f.counted_ok <= most_ok,
        ),
        of_peak("Cases offered a second, against the peak", f.offered, 2),
        of_peak("Cases served a second, against the peak", f.served, 0.9),
        none(f"Failed probes, of {f.probes:,}", f.failed_probes),
        ("Slowest probe", f"{f.slowest_probe_seconds * 1e3:.0f} ms", "≤ 1 s", f.slowest_probe_seconds <= 1),
        (
            "Active bytes afterwards",
            f"{f.active_bytes:,}",
            f"{f.baseline_bytes:,}",
            f.active_bytes == f.baseline_bytes,
        ),
        ("Resident memory, last third against the one before", resident, "within 2%", abs(drift) <= 0.02),
        ("Still recording", "yes" if f.recording else "no", "yes", f.recording),
        ("Trials that never came about", ", ".join(untried) or "none", "none", not untried),
    ]


def conclude(figures, *, full_run):
    """Prints the results, publishes those of a full run, and returns the exit code."""
    judged = rows(figures)
    cells = [[*row[:3], "met" if row[3] else "**missed**"] for row in judged]
    events = "; ".join(
        f"{what} {figures.counts[what]:,}" for what in ("answered", *TRIALS, "reloads without room")
    )
    text = (
        f"{table(['Figure', 'Measured', 'Required', 'Result'], cells)}\n\n"
        f"{figures.minutes:g} minutes of overload on {hardware()}. "
        f"The clients took {figures.generator_cores:.2f} of a core.\nIn the whole run: {events}."
    )
    print(text, flush=True)
    if full_run:
        publish("soak", text, PAGE)
    return int(not all(row[3] for row in judged))
