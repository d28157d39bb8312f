use std::time::Duration;

use super::measurements::{MAX_MODELS, MISMATCHES_KEPT};
use super::results::Summary;
use super::tally::MAX_CAUSES;
use super::*;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A request every 10 ms. `times` gives the delay and latency of each, in milliseconds.
fn paced(requests: u64, times: impl Fn(u64) -> (u64, u64)) -> Summary {
    let mut measured = Measurements::default();
    for index in 0..requests {
        let (due, (delay, latency)) = (index * 10, times(index));
        let [scheduled, sent, ended] = [due, due + delay, due + latency].map(millis);
        measured.add("m", &RequestOutcome { scheduled, sent, ended, ..Default::default() });
    }
    measured.finish(RunInfo { speed: Some(1.0), ..Default::default() })
}

#[test]
fn latency_counts_from_the_scheduled_time() {
    let json = paced(1000, |index| (1, index + 1)).json();
    for (key, exact) in [("mean", 0.5005), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)] {
        let got = json["latency_seconds"][key].as_f64().unwrap();
        assert!((got / exact - 1.0).abs() < 0.002, "{key}: {got}");
    }
}

#[test]
fn pace_is_lost_by_late_sending_or_a_growing_backlog_but_not_by_long_requests() {
    let notices = |summary: Summary| summary.run.notices.concat();
    assert!(notices(paced(200, |index| (index * 5, index * 5 + 1))).starts_with("The replay could not"));
    assert!(notices(paced(200, |index| (0, index * 10 + 20))).starts_with("The server could not"));
    assert_eq!(notices(paced(200, |_| (0, 5000))), "");
    assert_eq!(notices(paced(200, |index| (0, 1 + index % 50))), "");
}

#[test]
fn causes_are_grouped_and_bounded_and_still_add_up() {
    let mut measured = Measurements::default();
    let distinct = (1..=100).map(|length| "x".repeat(length));
    for cause in (0..5).map(|index| format!("line {index}: too\nlong")).chain(distinct) {
        measured.add("m", &RequestOutcome { failure: Some(cause), ..Default::default() });
    }
    let errors = measured.total.errors();
    assert_eq!(errors[0], ("line 0: too long".to_owned(), 5));
    assert_eq!(errors.len(), MAX_CAUSES + 1);
    assert_eq!(errors.iter().map(|error| error.1).sum::<u64>(), 105);
}

#[test]
fn models_and_their_differences_are_bounded_and_still_add_up() {
    let mut measured = Measurements::default();
    for place in 0..3000 {
        let model = (place % 100).to_string();
        measured.add(&model, &RequestOutcome::default());
        measured.mismatch(&model, Mismatch { size: place as f64, place, sentence: String::new() });
    }
    let models = measured.models();
    assert_eq!((models.len(), models[0].1.worst[0].size), (MAX_MODELS + 1, 2999.0));
    assert!(models.iter().all(|(_, model)| model.worst.len() == MISMATCHES_KEPT));
    assert_eq!(models.iter().map(|(_, model)| model.tally.requests).sum::<u64>(), 3000);
}

#[test]
fn no_request_is_lost_as_slots_widen() {
    for requests in [1, 2, 7, 1000, 54_321] {
        let summary = paced(requests, |_| (0, 3));
        let spans = summary.measured.timeline.spans(50, summary.run.elapsed);
        let sum = |count: fn(&timeline::Slot) -> u64| spans.iter().map(|span| count(&span.1)).sum::<u64>();
        assert_eq!(
            [sum(|slot| slot.offered), sum(|slot| slot.served), sum(|slot| slot.latency.count())],
            [requests; 3]
        );
        assert!(spans.len() <= 50 && spans.last().unwrap().0.end == summary.run.elapsed.as_secs_f64());
    }
}

#[test]
fn batch_size_leaves_out_what_the_server_did_before_the_run() {
    let mut measured = Measurements::default();
    for (at, steps, rows) in [(0, 1000, 1000), (500, 1010, 1040), (900, 1020, 1120)] {
        measured.server(millis(at), ServerSample { steps, rows, ..Default::default() });
    }
    assert_eq!(measured.timeline.server_total().unwrap().batch_size(), Some(6.0));
}

#[test]
fn an_empty_or_instant_run_shows_no_broken_figure() {
    for summary in [paced(0, |_| (0, 0)), paced(1, |_| (0, 0))] {
        let shown = summary.text() + &summary.html();
        assert!(!shown.contains("NaN") && !shown.contains("\"inf"), "{shown}");
    }
}

#[test]
fn figures_keep_three_digits_across_units() {
    let shown = [0.0, 4.2e-5, 0.000_999_9, 0.012_34, 0.099_99, 1.5, 7200.0].map(format::seconds);
    assert_eq!(shown, ["0 µs", "42.0 µs", "1.00 ms", "12.3 ms", "100 ms", "1.50 s", "120 min"]);
    assert_eq!(format::figure(1_234_567.8), "1,234,568");
}
