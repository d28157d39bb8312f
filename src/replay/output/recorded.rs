//! Results as a recording, which a later replay can verify against. Each request's messages lie together.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use super::{EarlierResult, Format, unwritable};
use crate::api::{Delivery, Result, invalid};
use crate::recording::{FileLabel, Item, REVISION, Reader, Topic, Writer, is_recording, now_ns};
use crate::replay::job::decode;
use crate::replay::play::Played;
use crate::wire::proto::v1::{RecordedEnd, RecordedRequest, RecordedResponse};
use crate::wire::status::recorded_end;
use crate::wire::{AnyRequest, AnyResponse};

/// A request's messages, while they wait for their turn.
#[derive(Message)]
struct Rendered {
    #[prost(message, required, tag = "1")]
    request: Timed,
    #[prost(message, repeated, tag = "2")]
    responses: Vec<Timed>,
    #[prost(message, required, tag = "3")]
    end: Timed,
}

#[derive(Message)]
struct Timed {
    /// Since the replay began.
    #[prost(uint64, tag = "1")]
    time_ns: u64,
    #[prost(bytes = "bytes", tag = "2")]
    data: Bytes,
}

pub fn read(path: &Path, mut pass: impl FnMut(EarlierResult) -> Result<()>) -> Result<()> {
    let reader = is_recording(path).then(|| Reader::open(path)).transpose()?;
    let reader = reader.filter(|reader| reader.label.results);
    let mut reader =
        reader.ok_or_else(|| invalid!("it holds no results of `replay`; name another --output"))?;
    let mut id = String::new();
    while let Some(Item::Message { topic, data, .. }) = reader.next()? {
        if topic == Topic::Requests {
            id = decode::<RecordedRequest>(&data)?.request.as_ref().map_or("", AnyRequest::id).to_owned();
        } else if topic == Topic::Ends {
            let RecordedEnd { number, fingerprint, replay_fault, .. } = decode(&data)?;
            pass(EarlierResult { number, id: std::mem::take(&mut id), fingerprint, is_fault: replay_fault })?;
        }
    }
    Ok(())
}

pub struct Mcap {
    /// Until the first result, so that a replay that never began leaves nothing in the way of the next.
    empty: Option<File>,
    writer: Option<Writer>,
    /// The time in the file at which this replay began.
    began_ns: u64,
    latest_request_ns: u64,
}

impl Mcap {
    pub fn open(path: &Path, file: File) -> Result<Self> {
        let start = |file| Self { empty: Some(file), writer: None, began_ns: now_ns(), latest_request_ns: 0 };
        if file.metadata().map_err(unwritable)?.len() == 0 {
            return Ok(start(file));
        }
        // MCAP cannot be added to, so the whole results go to a new file, which then takes the old one's place.
        let path = path.canonicalize().map_err(unwritable)?;
        let (copy, copy_path) =
            tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(unwritable)?.into_parts();
        _ = copy.try_lock();
        copy.set_permissions(file.metadata().map_err(unwritable)?.permissions()).map_err(unwritable)?;
        let synced = copy.try_clone().map_err(unwritable)?;
        let mut mcap = start(copy);
        mcap.copy(Reader::open(&path)?)?;
        mcap.flush().and_then(|()| synced.sync_data()).map_err(unwritable)?;
        copy_path.persist(&path).map_err(|error| unwritable(error.error))?;
        Ok(mcap)
    }

    fn copy(&mut self, mut reader: Reader) -> Result<()> {
        let mut held = Vec::new();
        while let Some(Item::Message { topic, time_ns, data, .. }) = reader.next()? {
            held.push((topic, time_ns, data));
            if topic == Topic::Ends {
                // The pace goes on from there, without the pause between the two runs.
                self.began_ns = held[0].1;
                for (topic, time_ns, data) in held.drain(..) {
                    self.writer()
                        .and_then(|writer| writer.write(topic, time_ns, &data))
                        .map_err(unwritable)?;
                }
            }
        }
        Ok(())
    }

    fn writer(&mut self) -> io::Result<&mut Writer> {
        if let Some(file) = self.empty.take() {
            self.writer = Some(Writer::new(file, &FileLabel::new(true))?);
        }
        self.writer.as_mut().ok_or_else(|| io::Error::other("an earlier write failed"))
    }
}

impl Format for Mcap {
    fn render(&self, Played { job, outcome, responses, status, .. }: Played) -> io::Result<Vec<u8>> {
        let parameter = |name| match responses.last()? {
            (_, AnyResponse::Infer(response)) => response.integer(name),
            (_, AnyResponse::Generate(_)) => None,
        };
        let number = job.number;
        let end = RecordedEnd {
            number,
            position: parameter("position"),
            fingerprint: job.fingerprint,
            replay_fault: outcome.is_fault(),
            ..recorded_end(&status)
        };
        let request = RecordedRequest {
            number,
            stream: if job.delivery == Delivery::Stream { number } else { 0 },
            seed: parameter("seed").filter(|_| job.seed.is_some()).or(job.seed),
            revision: REVISION,
            request: Some(job.request),
        };
        let timed = |time: Duration, data| Timed { time_ns: time.as_nanos() as u64, data };
        let responses = responses.into_iter().map(|(time, response)| {
            timed(time, RecordedResponse { number, response: Some(response) }.encode_to_vec().into())
        });
        let rendered = Rendered {
            request: timed(outcome.scheduled, request.encode_to_vec().into()),
            responses: responses.collect(),
            end: timed(outcome.ended, end.encode_to_vec().into()),
        };
        Ok(rendered.encode_to_vec())
    }

    fn write(&mut self, rendered: &[u8]) -> io::Result<()> {
        let Rendered { request, responses, end } = Rendered::decode(rendered)?;
        // A request that waited for its sequence was sent after later ones, but must not be filed after them.
        self.latest_request_ns = self.latest_request_ns.max(self.began_ns + request.time_ns);
        let (shift_ns, writer) = (self.latest_request_ns - request.time_ns, self.writer()?);
        let mut write = |topic, Timed { time_ns, data }| writer.write(topic, shift_ns + time_ns, &data);
        write(Topic::Requests, request)?;
        responses.into_iter().try_for_each(|response| write(Topic::Responses, response))?;
        write(Topic::Ends, end)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.as_mut().map_or(Ok(()), Writer::flush)
    }

    fn finish(mut self: Box<Self>, is_complete: bool) -> io::Result<()> {
        if !is_complete {
            return self.flush();
        }
        self.writer()?;
        self.writer.take().map_or(Ok(()), Writer::finish)
    }
}

/// Results that are not complete must not look it.
impl Drop for Mcap {
    fn drop(&mut self) {
        self.writer.take().into_iter().for_each(Writer::abandon);
    }
}
