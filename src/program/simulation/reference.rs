//! What the toy program's clients may see, worked out one request at a time with no server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::toy::IDLE_TIMEOUT;
use crate::api::{Error, Result};

/// One row of a request. The steps of a sequence count from 1, so 0 means never.
#[derive(Debug, Clone, Copy, Default)]
pub struct Script {
    /// Every element of its state, if the request starts a sequence.
    pub initial: i64,
    pub addend: i64,
    pub raise_at: i64,
    pub done_at: i64,
    pub scratch_bytes: i64,
}

#[derive(Debug, Clone, Default)]
pub struct ToyRequest {
    pub model: usize,
    pub sequence: Option<i128>,
    pub starts: bool,
    pub ends: bool,
    pub rows: Vec<Script>,
    pub width: usize,
    pub steps: u64,
    /// 0 leaves the parameter out.
    pub every: u64,
    /// Steps in each message of a stream, or 0 for a unary call.
    pub chunk: u64,
    pub priority: u64,
    pub timeout: Option<Duration>,
}

/// A request, and what its client saw.
#[derive(Debug)]
pub struct Exchange {
    pub request: ToyRequest,
    pub sent: Instant,
    /// By returned step, and then by row.
    pub values: Vec<Vec<i64>>,
    pub outcome: Option<Result<()>>,
}

/// A sequence between two requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SequenceState {
    value: i64,
    position: i64,
}

#[derive(PartialEq)]
enum Ending {
    AllSteps,
    Done,
    Raises,
}

/// `exchanges` are in the order sent. A client that hangs up cannot know how many steps were committed, so this keeps
/// every state that a sequence may be in, and each later answer must agree with one of them.
pub fn check(exchanges: &[Exchange]) {
    let mut sequences = BTreeMap::new();
    for exchange @ Exchange { request, sent, outcome, .. } in exchanges {
        let unknown = || (BTreeSet::from([None]), *sent);
        let (states, renewed) = match request.sequence {
            Some(id) => sequences.entry((request.model, id)).or_insert_with(unknown),
            None => &mut unknown(),
        };
        if *sent >= *renewed + IDLE_TIMEOUT {
            states.insert(None);
        }
        let after: BTreeSet<_> = states.iter().flat_map(|&before| states_after(exchange, before)).collect();
        assert!(!after.is_empty(), "no state in {states:?} explains {exchange:?}");
        *states = after;
        if matches!(outcome, Some(Ok(()))) {
            *renewed = *sent;
        }
    }
}

/// Empty if the exchange cannot have happened from `before`. A state of `None` is a sequence that does not exist.
fn states_after(exchange: &Exchange, before: Option<SequenceState>) -> Vec<Option<SequenceState>> {
    let Exchange { request, values: seen, outcome, .. } = exchange;
    let code = outcome.as_ref().expect("every request ends").as_ref().map_or_else(Error::label, |()| "ok");
    let (initial, origin) = match before {
        _ if request.starts => (request.rows.iter().map(|row| row.initial).collect(), 0),
        Some(SequenceState { value, position }) => (vec![value], position),
        None if seen.is_empty() && ["invalid_argument", "unavailable", "cancelled"].contains(&code) => {
            return vec![None];
        }
        None => return Vec::new(),
    };
    let (values, ending) = roll_out(request, initial, origin);
    let returned = returned_steps(request, &values, &ending);
    let may_have_committed = |&steps: &usize| {
        let is_all = steps == values.len();
        let due: Vec<_> =
            returned.iter().filter(|(step, _)| *step < steps).map(|(_, rows)| rows.clone()).collect();
        // A stream delivers every committed step that is to be returned, even if it then fails.
        let is_delivered = seen.len() == if request.chunk > 0 || code == "ok" { due.len() } else { 0 };
        due.starts_with(seen)
            && match code {
                "ok" => is_delivered && is_all && ending != Ending::Raises,
                "internal" => is_delivered && is_all && ending == Ending::Raises,
                "unavailable" => steps == 0,
                // Some rows of a step may have been committed in a batch before the one that failed.
                "aborted" => is_delivered && (steps > 0 || request.rows.len() > 1),
                "resource_exhausted" => is_delivered,
                "cancelled" => true,
                _ => false,
            }
    };
    let mut after = Vec::new();
    for steps in (0..=values.len()).filter(may_have_committed) {
        let state = steps.checked_sub(1).map_or(before, |last| {
            Some(SequenceState { value: values[last][0], position: origin + steps as i64 })
        });
        match (steps == values.len(), &ending, code) {
            (true, Ending::Done, _) => after.push(None),
            (true, Ending::AllSteps, "ok") if request.ends => after.push(None),
            (true, Ending::AllSteps, "cancelled") if request.ends => after.extend([None, state]),
            _ => after.push(state),
        }
    }
    after
}

/// Each step that is returned, with each row's latest value since the one before. No live row's value is 0.
fn returned_steps(request: &ToyRequest, values: &[Vec<i64>], ending: &Ending) -> Vec<(usize, Vec<i64>)> {
    let every = request.every.max(1) as usize;
    let spans =
        values.chunks(every).enumerate().filter(|(_, span)| span.len() == every || *ending != Ending::Raises);
    let latest = |span: &[Vec<i64>], row: usize| span.iter().map(|step| step[row]).rfind(|&value| value != 0);
    let rows = |span| (0..request.rows.len()).map(|row| latest(span, row).unwrap_or(0)).collect();
    spans.map(|(index, span)| (index * every + span.len() - 1, rows(span))).collect()
}

/// The values of each step, up to one that raises. A row that is done gives zeros.
fn roll_out(request: &ToyRequest, initial: Vec<i64>, origin: i64) -> (Vec<Vec<i64>>, Ending) {
    let (mut live, mut values): (Vec<_>, _) = (initial.into_iter().map(Some).collect(), Vec::new());
    for step in (origin + 1..).take(request.steps as usize) {
        let mut row_values = Vec::new();
        for (state, script) in live.iter_mut().zip(&request.rows) {
            if state.is_some() && step == script.raise_at {
                return (values, Ending::Raises);
            }
            let next = state.map(|value| value + script.addend * step);
            row_values.push(next.unwrap_or(0));
            *state = next.filter(|_| step != script.done_at);
        }
        values.push(row_values);
        if live.iter().all(Option::is_none) {
            return (values, Ending::Done);
        }
    }
    (values, Ending::AllSteps)
}
