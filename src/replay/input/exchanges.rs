//! A recording's interleaved messages, gathered into one exchange for each request, in order of arrival.
//!
//! Only a window of requests is in memory, and their responses stay in the file. When the window fills behind
//! a long request, a second cursor goes on ahead to see how the open ones end.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::api::{Result, invalid};
use crate::recording::{Dropped, Item, Reader, StoredMessage, Topic};
use crate::replay::job::{SequenceKey, decode, sequence_of, source_of};
use crate::wire::AnyRequest;
use crate::wire::proto::v1::{RecordedEnd, RecordedRequest};

const WINDOW_REQUESTS: usize = 2048;
const WINDOW_BYTES: usize = 32 << 20;

/// Reads a response's number, and passes over the rest.
#[derive(prost::Message)]
struct Numbered {
    #[prost(uint64, tag = "1")]
    number: u64,
}

pub struct Exchange {
    pub number: u64,
    pub stream: u64,
    pub seed: Option<u64>,
    pub revision: u32,
    pub request: AnyRequest,
    pub sequence: Option<SequenceKey>,
    /// The sequence that it branches from.
    pub source: Option<SequenceKey>,
    pub time_ns: u64,
    pub share: f64,
    /// Requests were dropped just before it.
    pub follows_gap: bool,
    pub count: usize,
    pub responses: Vec<StoredMessage>,
    /// `None` when the recording was cut first.
    pub end: Option<RecordedEnd>,
    /// Until its end or the cut. `None` while neither has been read.
    pub lasted: Option<Duration>,
    bytes: usize,
}

pub struct Exchanges {
    pub reader: Reader,
    pub dropped: Dropped,
    keeps_responses: bool,
    window: VecDeque<Exchange>,
    window_bytes: usize,
    /// How many have left the window.
    taken: usize,
    /// By number: the place among all requests of each whose end is still to come.
    open: FxHashMap<u64, usize>,
    latest_ns: u64,
    after_gap: bool,
    is_exhausted: bool,
}

impl Exchanges {
    pub fn new(reader: Reader, keeps_responses: bool) -> Self {
        Self {
            reader,
            dropped: Dropped::default(),
            keeps_responses,
            window: VecDeque::new(),
            window_bytes: 0,
            taken: 0,
            open: FxHashMap::default(),
            latest_ns: 0,
            after_gap: false,
            is_exhausted: false,
        }
    }

    pub fn take(&mut self) -> Result<Option<Exchange>> {
        self.peek(0)?;
        Ok(self.window.pop_front().inspect(|exchange| {
            self.taken += 1;
            self.window_bytes -= exchange.bytes;
        }))
    }

    /// `None` past the end of the recording, or of the window.
    pub fn peek(&mut self, index: usize) -> Result<Option<&Exchange>> {
        while !self.is_exhausted && self.window.get(index).is_none_or(|exchange| exchange.lasted.is_none()) {
            if self.window.len() < WINDOW_REQUESTS && self.window_bytes < WINDOW_BYTES {
                self.read()?;
            } else if index < self.window.len() {
                self.scout()?;
            } else {
                break;
            }
        }
        Ok(self.window.get(index))
    }

    fn read(&mut self) -> Result<()> {
        match self.reader.next()? {
            Some(Item::Message { topic: Topic::Requests, time_ns, data, .. }) => {
                self.begin(time_ns, &data)?
            }
            Some(Item::Dropped(Dropped { requests, responses })) => {
                self.after_gap |= requests > 0;
                self.dropped.requests = self.dropped.requests.saturating_add(requests);
                self.dropped.responses = self.dropped.responses.saturating_add(responses);
            }
            Some(item) => self.absorb(item)?,
            None => {
                self.is_exhausted = true;
                self.cut();
            }
        }
        Ok(())
    }

    fn scout(&mut self) -> Result<()> {
        let mut scout = self.reader.clone();
        while !self.open.is_empty() {
            match scout.next()? {
                Some(item) => self.absorb(item)?,
                None => self.cut(),
            }
        }
        Ok(())
    }

    fn begin(&mut self, time_ns: u64, data: &[u8]) -> Result<()> {
        let RecordedRequest { number, stream, seed, revision, request } = decode(data)?;
        let request =
            request.ok_or_else(|| invalid!("request {number} is of a kind that this release lacks"))?;
        if self.open.insert(number, self.taken + self.window.len()).is_some() {
            return Err(invalid!("two requests have the number {number}; recordings cannot be merged"));
        }
        self.latest_ns = self.latest_ns.max(time_ns);
        self.window_bytes += data.len();
        self.window.push_back(Exchange {
            sequence: sequence_of(&request),
            source: source_of(&request),
            number,
            stream,
            seed,
            revision,
            request,
            time_ns,
            share: self.reader.share_read(),
            follows_gap: std::mem::take(&mut self.after_gap),
            count: 0,
            responses: Vec::new(),
            end: None,
            lasted: None,
            bytes: data.len(),
        });
        Ok(())
    }

    /// Takes in a response or an end, unless the scout has already, or its request is in an earlier file.
    fn absorb(&mut self, item: Item) -> Result<()> {
        let Item::Message { topic, time_ns, data, stored } = item else { return Ok(()) };
        self.latest_ns = self.latest_ns.max(time_ns);
        match topic {
            Topic::Requests => {}
            Topic::Responses => {
                if let Some(place) = self.open.get(&decode::<Numbered>(&data)?.number) {
                    let exchange = &mut self.window[place - self.taken];
                    exchange.count += 1;
                    exchange.responses.extend(self.keeps_responses.then_some(stored));
                }
            }
            Topic::Ends => {
                let end: RecordedEnd = decode(&data)?;
                if let Some(place) = self.open.remove(&end.number) {
                    let exchange = &mut self.window[place - self.taken];
                    exchange.lasted = Some(Duration::from_nanos(time_ns.saturating_sub(exchange.time_ns)));
                    exchange.end = Some(end);
                }
            }
        }
        Ok(())
    }

    fn cut(&mut self) {
        for (_, place) in self.open.drain() {
            let exchange = &mut self.window[place - self.taken];
            exchange.lasted = Some(Duration::from_nanos(self.latest_ns - exchange.time_ns));
        }
    }
}
