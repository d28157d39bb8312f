//! The report's plots, each with a caption that says how it was measured.

use std::ops::Range;

use super::chart::{Axis, Chart, Unit};
use super::format::{count, figure, seconds};
use super::results::Summary;
use super::samples::ServerSample;
use super::timeline::Slot;
use crate::api::units::show_size;

/// In the units of the drawing, which match pixels at the page's full width.
const WIDE: f64 = 1000.0;
const HALF: f64 = 475.0;
const MAX_SPANS: usize = 50;

type Span = (Range<f64>, Slot);

impl Summary {
    pub(super) fn plots(&self) -> String {
        // With fewer requests in each span, a plot shows chance rather than load.
        let wanted = (self.measured.total.requests / 5).clamp(10, MAX_SPANS as u64) as usize;
        let [spans, fine] =
            [wanted, MAX_SPANS].map(|most| self.measured.timeline.spans(most, self.run.elapsed));
        let plots = [
            self.latency(&fine),
            self.distribution(),
            self.load(&spans),
            self.batches(&fine),
            self.memory(&fine),
        ];
        plots.into_iter().flatten().collect()
    }

    fn over_time(&self, width: f64, y: Axis) -> Chart {
        let ticks = if width == WIDE { 12 } else { 7 };
        Chart::new(width, Axis::spanning(self.run.elapsed.as_secs_f64(), Unit::Seconds, ticks), y)
    }

    fn latency_axis(&self) -> Option<Axis> {
        let latency = &self.measured.total.latency;
        let [least, typical, most] = [0.0, 0.25, 1.0].map(|quantile| latency.quantile(quantile));
        (latency.count() > 0).then(|| Axis::for_times(least, typical, most))
    }

    fn latency(&self, spans: &[Span]) -> Option<String> {
        let axis = self.latency_axis()?;
        let caption = format!(
            "Successful requests, by the time that they were due, in spans of {}.{}",
            width(spans),
            scale_note(&axis)
        );
        let mut chart = self.over_time(WIDE, axis);
        let spans: Vec<_> = spans.iter().filter(|(_, slot)| slot.latency.count() > 0).collect();
        let series = [("muted", "max", 1.0), ("second", "p90", 0.9), ("first", "p50", 0.5)];
        for (class, _, quantile) in series {
            let points = spans.iter().map(|(time, slot)| (middle(time), slot.latency.quantile(quantile)));
            chart.dots(class, &points.collect::<Vec<_>>());
        }
        for (time, Slot { latency, .. }) in spans {
            let figures =
                series.map(|(_, name, quantile)| format!("{name} {}", seconds(latency.quantile(quantile))));
            chart.tip(
                time.start,
                time.end,
                &format!("{} requests: {}", count(latency.count()), figures.join(", ")),
            );
        }
        let [max, p90, p50] = series.map(|(class, name, _)| (class, name));
        Some(card("wide", "Latency over time", &[p50, p90, max], &chart, &caption))
    }

    fn distribution(&self) -> Option<String> {
        const BINS: usize = 40;
        let (axis, latency) = (self.latency_axis()?, &self.measured.total.latency);
        let mut bins = [0; BINS];
        for (seconds, requests) in latency.values() {
            bins[((axis.position(seconds) * BINS as f64) as usize).min(BINS - 1)] += requests;
        }
        let edges: Vec<_> = (0..=BINS).map(|edge| axis.value(edge as f64 / BINS as f64)).collect();
        let caption = format!("The number of successful requests at each latency.{}", scale_note(&axis));
        let most = largest(bins.map(|requests| requests as f64));
        let mut chart = Chart::new(HALF, axis, Axis::linear(most, Unit::Plain).whole());
        for (edges, requests) in edges.windows(2).zip(bins).filter(|&(_, requests)| requests > 0) {
            let (from, to) = (edges[0], edges[1]);
            chart.bar("first", from, to, requests as f64);
            chart.tip(from, to, &format!("{} from {} to {}", count(requests), seconds(from), seconds(to)));
        }
        let rules = [("first", "p50", 0.5), ("second", "p90", 0.9), ("muted", "p99", 0.99)];
        for (class, _, quantile) in rules {
            chart.rule(class, latency.quantile(quantile));
        }
        Some(card("", "Latency distribution", &rules.map(|(class, name, _)| (class, name)), &chart, &caption))
    }

    fn load(&self, spans: &[Span]) -> Option<String> {
        if self.measured.total.requests == 0 {
            return None;
        }
        let rate = |time: &Range<f64>, requests: u64| requests as f64 / (time.end - time.start).max(1e-6);
        let stairs = |requests: fn(&Slot) -> u64| -> Vec<_> {
            let stair =
                |(time, slot): &Span| [time.start, time.end].map(|at| (at, rate(time, requests(slot))));
            spans.iter().flat_map(stair).collect()
        };
        let [offered, served, failed] =
            [stairs(|slot| slot.offered), stairs(|slot| slot.served), stairs(|slot| slot.failed)];
        let most = largest(offered.iter().chain(&served).chain(&failed).map(|point| point.1));
        let mut chart = self.over_time(HALF, Axis::linear(most, Unit::Plain));
        let mut legend = vec![("second", "offered"), ("first", "served")];
        chart.area("first", &served);
        chart.line("second", &offered);
        if self.measured.total.failed > 0 {
            chart.line("bad", &failed);
            legend.push(("bad", "failed"));
        }
        for (time, slot) in spans {
            let [offered, served, failed] = [slot.offered, slot.served, slot.failed].map(count);
            chart.tip(time.start, time.end, &format!("{offered} offered, {served} served, {failed} failed"));
        }
        let meaning = match self.run.speed {
            Some(_) => "A backlog grows while more are offered than end.",
            None => "This run had no pace to keep, so a request was offered whenever there was room.",
        };
        let caption = format!("Requests a second, in spans of {}. {meaning}", width(spans));
        Some(card("", "Offered and served load", &legend, &chart, &caption))
    }

    fn batches(&self, spans: &[Span]) -> Option<String> {
        let mean = self.measured.timeline.server_total()?.batch_size()?;
        let sizes: Vec<_> =
            spans.iter().filter_map(|(time, slot)| Some((time, slot.server?.batch_size()?))).collect();
        let mut chart =
            self.over_time(HALF, Axis::linear(largest(sizes.iter().map(|size| size.1)), Unit::Plain));
        chart.dots("first", &sizes.iter().map(|&(time, rows)| (middle(time), rows)).collect::<Vec<_>>());
        for (time, rows) in sizes {
            chart.tip(time.start, time.end, &format!("{} rows", figure(rows)));
        }
        let caption = format!(
            "Mean rows in a step, {} over the run. The server's counters include any other clients.",
            figure(mean)
        );
        Some(card("", "Batch size", &[], &chart, &caption))
    }

    fn memory(&self, spans: &[Span]) -> Option<String> {
        let peak = self.measured.timeline.server_total()?;
        let most = Some(peak.active_bytes.max(peak.reserved_bytes)).filter(|&bytes| bytes > 0)?;
        let samples: Vec<_> = spans.iter().filter_map(|(time, slot)| Some((time, slot.server?))).collect();
        let points = |bytes: fn(&ServerSample) -> u64| -> Vec<_> {
            samples.iter().map(|(time, sample)| (middle(time), bytes(sample) as f64)).collect()
        };
        let mut chart = self.over_time(HALF, Axis::linear(most as f64, Unit::Bytes));
        // Broad, or it would hide behind the active bytes, which often equal it.
        chart.dots("second broad", &points(|sample| sample.reserved_bytes));
        chart.dots("first", &points(|sample| sample.active_bytes));
        for (time, sample) in samples {
            let [active, reserved] =
                [sample.active_bytes, sample.reserved_bytes].map(|bytes| show_size(bytes as usize));
            chart.tip(time.start, time.end, &format!("{active} active, {reserved} reserved"));
        }
        let caption =
            "Live tensors, and what the allocator holds. These are samples, so a brief peak can be missed.";
        Some(card("", "Server memory", &[("first", "active"), ("second", "reserved")], &chart, caption))
    }
}

fn card(class: &str, title: &str, legend: &[(&str, &str)], chart: &Chart, caption: &str) -> String {
    let keys: String =
        legend.iter().map(|(class, name)| format!(r#"<span class="key {class}">{name}</span>"#)).collect();
    let svg = chart.svg(title);
    format!(
        "<figure class=\"card {class}\"><header><h2>{title}</h2>{keys}</header>{svg}<figcaption>{caption}</figcaption></figure>\n"
    )
}

fn scale_note(axis: &Axis) -> &'static str {
    if axis.logarithmic { " Latency is on a logarithmic scale." } else { "" }
}

fn width(spans: &[Span]) -> String {
    seconds(spans.first().map_or(0.0, |(time, _)| time.end - time.start))
}

fn middle(time: &Range<f64>) -> f64 {
    time.start.midpoint(time.end)
}

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}
