//! Turns a recording's exchanges into jobs that will do to each sequence what was done to it then.

use std::collections::HashMap;
use std::time::Duration;

use self::RecordedOutcome::{Failed, Interrupted, Refused, Succeeded};
use super::exchanges::{Exchange, Exchanges};
use super::expiries::Expiries;
use crate::api::{Delivery, Reason, Result};
use crate::recording::Reader;
use crate::replay::job::{Expected, Job, Recorded, SequenceKey};
use crate::wire::AnyRequest;
use crate::wire::status::Code;

/// The oldest recordings hold no reasons. In them, these words stand for `Reason::UnknownSequence`.
const OLD_UNKNOWN_SEQUENCE: &str = "it is unknown, or has ended or expired";

#[derive(Clone, Copy, PartialEq)]
enum RecordedOutcome {
    Succeeded,
    /// For a reason that should recur.
    Failed(Code),
    /// For lack of room or time, before its first step.
    Refused,
    /// After any number of steps.
    Interrupted,
}

#[derive(Clone, Copy, Default)]
struct Sequence {
    position: Option<u64>,
    /// The replay's state is the recorded server's.
    is_faithful: bool,
}

pub struct History {
    exchanges: Exchanges,
    first_ns: Option<u64>,
    sequences: HashMap<SequenceKey, Sequence>,
    expiries: Expiries,
    /// Requests left out because they changed nothing in their sequence, and now might.
    idle: u64,
    /// Requests left out because their sequence began outside the file.
    orphans: u64,
    unknown: u64,
}

impl History {
    pub fn new(reader: Reader, verify: bool) -> Self {
        Self {
            exchanges: Exchanges::new(reader, verify),
            first_ns: None,
            sequences: HashMap::new(),
            expiries: Expiries::default(),
            idle: 0,
            orphans: 0,
            unknown: 0,
        }
    }

    pub fn next(&mut self) -> Result<Option<Job>> {
        loop {
            if let Some((key, time_ns)) = self.expiries.next(&mut self.exchanges)? {
                if self.sequences.remove(&key).is_some() {
                    return Ok(Some(Job::expiry(key, self.since_first(time_ns))));
                }
                continue;
            }
            let Some(mut exchange) = self.exchanges.take()? else { return Ok(None) };
            self.expiries.note(&exchange);
            if exchange.follows_gap {
                self.sequences.values_mut().for_each(|sequence| *sequence = Sequence::default());
            }
            let at = self.since_first(exchange.time_ns);
            let mut recorded = recorded(&mut exchange);
            let needed = exchange.source.as_ref().or(exchange.sequence.as_ref());
            let missed = needed.filter(|_| exchange.missed_sequence());
            let missed_sequence = missed.is_some();
            if let Some(key) = missed {
                self.sequences.remove(key);
            } else if !self.follow(&exchange, &mut recorded)? {
                continue;
            }

            let delivery = if exchange.stream > 0 { Delivery::Stream } else { Delivery::Unary };
            let closes = exchange.ended_sequence();
            let job = Job::new(exchange.number, Some(at), exchange.request, delivery);
            return Ok(Some(Job {
                share: exchange.share,
                seed: exchange.seed,
                closes,
                missed_sequence,
                recorded: Some(recorded),
                ..job
            }));
        }
    }

    fn since_first(&mut self, time_ns: u64) -> Duration {
        Duration::from_nanos(time_ns.saturating_sub(*self.first_ns.get_or_insert(time_ns)))
    }

    /// Moves the request's sequence on. False if the request is to be left out.
    fn follow(&mut self, exchange: &Exchange, recorded: &mut Recorded) -> Result<bool> {
        let known = |key: &SequenceKey| self.sequences.get(key).copied();
        let (outcome, live) = (exchange.outcome(), exchange.sequence.as_ref().and_then(known));
        let from = match (&exchange.source, &exchange.sequence) {
            (Some(source), _) => known(source),
            (None, None) => return Ok(true),
            (None, Some(_)) if exchange.flag("sequence_start") => Some(Sequence {
                position: Some(exchange.count_of("position").unwrap_or(0)),
                is_faithful: true,
            }),
            (None, Some(_)) => live,
        };
        let Some(mut sequence) = from else {
            // These need no live sequence in order to recur.
            let recurs = matches!(outcome, Failed(Code::InvalidArgument | Code::NotFound));
            self.orphans += u64::from(!recurs);
            if let Some(key) = exchange.sequence.as_ref().filter(|_| !recurs) {
                self.sequences.remove(key);
            }
            return Ok(recurs);
        };
        if !sequence.is_faithful {
            recorded.expected = Expected::Unknown;
            self.unknown += 1;
        }
        let Some(key) = &exchange.sequence else { return Ok(true) };
        let committed = match outcome {
            Refused => Some(0),
            Interrupted => self.committed_steps(key, exchange, sequence.position)?,
            _ => None,
        };
        match (outcome, committed) {
            (_, Some(0)) => {
                self.idle += 1;
                return Ok(false);
            }
            (_, Some(steps)) => {
                (recorded.committed_steps, recorded.cancel_after) = (Some(steps), None);
                sequence.position = sequence.position.map(|position| position + steps);
            }
            _ if exchange.ended_sequence() => {
                self.sequences.remove(key);
                return Ok(true);
            }
            (Succeeded, _) => sequence.position = exchange.end.as_ref().and_then(|end| end.position),
            _ if exchange.failed_a_precondition() => return Ok(true),
            // It may have committed steps, or none. Either way it will again.
            (Failed(_), _) => sequence = Sequence { position: None, ..live.unwrap_or(sequence) },
            _ => sequence = Sequence::default(),
        }
        self.sequences.insert(key.clone(), sequence);
        Ok(true)
    }

    /// A server runs ahead of what it has sent. Only the sequence's next success shows how far it got.
    fn committed_steps(
        &mut self,
        key: &SequenceKey,
        exchange: &Exchange,
        from: Option<u64>,
    ) -> Result<Option<u64>> {
        let Some(from) = from.filter(|_| exchange.steps() > 0) else { return Ok(None) };
        let (mut index, mut asked) = (0, exchange.steps());
        while let Some(next) = self.exchanges.peek(index)?.filter(|next| !next.follows_gap) {
            index += 1;
            match next.outcome() {
                _ if next.sequence.as_ref() != Some(key) => {}
                _ if next.flag("sequence_start") => break,
                Refused => {}
                _ if next.failed_a_precondition() => {}
                // They were cancelled together, and this one waited behind the first.
                Interrupted if next.stream > 0 && next.stream == exchange.stream => {
                    asked = asked.saturating_add(next.steps());
                }
                Succeeded => {
                    let reached = next.end.as_ref().and_then(|end| {
                        end.start_position.or_else(|| end.position?.checked_sub(next.steps()))
                    });
                    let steps = reached.and_then(|reached| reached.checked_sub(from));
                    return Ok(steps
                        .filter(|&steps| steps <= asked)
                        .map(|steps| steps.min(exchange.steps())));
                }
                _ => break,
            }
        }
        Ok(None)
    }

    /// With `read_all`, also what lies at the recording's end.
    pub fn warnings(&self, read_all: bool) -> Vec<String> {
        let dropped = self.exchanges.dropped;
        let counted = [
            (dropped.requests, "requests are missing, because the recorder fell behind"),
            (dropped.responses, "responses are missing, because the recorder fell behind"),
            (self.orphans, "requests were left out, because their sequences began outside the file"),
            (
                self.idle,
                "requests of sequences were left out, because they were cancelled or refused before a step",
            ),
            (
                self.unknown,
                "requests could not be judged, because their sequences had a gap or a cancellation before them",
            ),
        ];
        let counted = counted.into_iter().filter(|&(count, _)| count > 0);
        let ends = self.exchanges.reader.warnings().filter(|_| read_all);
        ends.chain(counted.map(|(count, what)| format!("{count} {what}"))).collect()
    }
}

fn recorded(exchange: &mut Exchange) -> Recorded {
    let outcome = exchange.outcome();
    let end = exchange.end.clone().unwrap_or_default();
    Recorded {
        arrival_ns: exchange.time_ns,
        has_all: matches!(outcome, Succeeded | Failed(_)) && !end.responses_dropped,
        expected: match outcome {
            Succeeded => Expected::Success,
            Failed(code) => Expected::Failure(code, end.message),
            Refused | Interrupted => Expected::Prefix,
        },
        revision: exchange.revision,
        count: exchange.count,
        responses: std::mem::take(&mut exchange.responses),
        cancel_after: exchange.lasted.filter(|_| outcome == Interrupted),
        committed_steps: None,
    }
}

impl Exchange {
    fn outcome(&self) -> RecordedOutcome {
        match self.end.as_ref().map_or(Code::Cancelled, |end| Code::from(end.code)) {
            Code::Ok => Succeeded,
            Code::Unavailable => Refused,
            Code::Cancelled | Code::DeadlineExceeded | Code::Aborted => Interrupted,
            code => Failed(code),
        }
    }

    /// It then ran no step.
    fn failed_a_precondition(&self) -> bool {
        let reason = self.end.as_ref().and_then(|end| end.reason.as_deref());
        self.outcome() == Failed(Code::FailedPrecondition) && reason != Some(Reason::PartlyDone.name())
    }

    fn ended_sequence(&self) -> bool {
        let is_over = self.end.as_ref().is_some_and(|end| end.lifetime_microseconds == Some(0));
        self.outcome() == Succeeded && (is_over || self.flag("sequence_end"))
    }

    fn missed_sequence(&self) -> bool {
        self.end.as_ref().is_some_and(|end| match &end.reason {
            Some(reason) => reason == Reason::UnknownSequence.name(),
            None => end.message.contains(OLD_UNKNOWN_SEQUENCE),
        })
    }

    fn flag(&self, name: &str) -> bool {
        matches!(&self.request, AnyRequest::Infer(request) if request.flag(name))
    }

    fn count_of(&self, name: &str) -> Option<u64> {
        if let AnyRequest::Infer(request) = &self.request { request.count(name) } else { None }
    }

    fn steps(&self) -> u64 {
        self.count_of("steps").unwrap_or(1)
    }
}
