//! The files that `replay` reads: JSON Lines, traces and recordings.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use flate2::write::GzEncoder;
use mcap::records::{MessageHeader, Metadata};
use mcap::{Compression, WriteOptions};
use prost::Message;

use super::{Target, assert_one_line, assert_whole, edgy, pick, request};
use crate::api::{DType, Error, Result, TensorInfo};
use crate::recording::{Item, Reader, is_recording};
use crate::replay::Selection;
use crate::replay::input::JobList;
use crate::wire::json::request::{apply_types, lacks_types};
use crate::wire::proto::v1::{RecordedEnd, RecordedRequest, RecordedResponse};
use crate::wire::{AnyRequest, AnyResponse};

pub const REPLAY: Target = Target { check, sample };

const TEXTS: [&str; 4] = [
    include_str!("../../fuzz/seeds/replay/prompts.jsonl"),
    include_str!("../../fuzz/seeds/replay/tensors.jsonl"),
    include_str!("../../fuzz/seeds/replay/commas.csv"),
    include_str!("../../fuzz/seeds/replay/semicolons.csv"),
];

/// A small archive can hold a great many lines.
const MAX_JOBS: u64 = 100;

fn check(bytes: &[u8]) -> Result<()> {
    // A folder of its own, since a recording goes on in the files beside it.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("input");
    std::fs::write(&path, bytes).unwrap();
    if is_recording(&path) { check_recording(&path) } else { check_text(&path, bytes) }
        .inspect_err(assert_one_line)
}

fn open(path: &Path, verify: bool) -> Result<JobList> {
    JobList::open(&Selection {
        file: path.into(),
        length_scale: None,
        limit: Some(MAX_JOBS),
        shard: None,
        verify,
    })
}

fn check_text(path: &Path, bytes: &[u8]) -> Result<()> {
    let names_its_line = |error: &Error| {
        let begins = |start| error.to_string().starts_with(&format!("{}: {start}", path.display()));
        assert!(["line ", "it holds ", "cannot read the file: "].into_iter().any(begins), "{error}");
    };
    let lines = read_lines(path).inspect_err(names_its_line)?;
    assert!(lines.is_sorted_by(|earlier, later| earlier.0 < later.0));
    assert!(lines.iter().filter_map(|line| line.1).is_sorted());

    let is_plain = |text: &&str| !text.contains(['\0', '\r']);
    if let Some(text) = str::from_utf8(bytes).ok().filter(is_plain) {
        let as_windows_saves_it =
            format!("\u{feff}{}", text.trim_start_matches('\u{feff}').replace('\n', "\r\n"));
        std::fs::write(path, utf16(&as_windows_saves_it)).unwrap();
        assert_eq!(read_lines(path), Ok(lines));
    }
    Ok(())
}

fn read_lines(path: &Path) -> Result<Vec<(u64, Option<Duration>, AnyRequest)>> {
    let (mut jobs, mut lines) = (open(path, false)?, Vec::new());
    while let Some(job) = jobs.next()? {
        // What the reader lets through is well formed. Shared memory is the server's to refuse.
        match job.infer().cloned() {
            Some(mut request) if lacks_types(&request) => {
                let listed = TensorInfo { name: "x".into(), dtype: DType::F32, dims: vec![2] };
                _ = apply_types(&mut request, &[listed]).inspect_err(assert_one_line);
            }
            Some(request) => match request.tensors() {
                Ok(tensors) => tensors.iter().for_each(|(_, tensor)| assert_whole(tensor)),
                Err(error) => assert!(error.to_string().contains("shared_memory_region"), "{error}"),
            },
            None => {}
        }
        lines.push((job.number, job.at, job.request));
    }
    Ok(lines)
}

fn check_recording(path: &Path) -> Result<()> {
    let mut jobs = open(path, true)?;
    while let Some(job) = jobs.next()? {
        assert!(
            (0.0..=1.0).contains(&job.share) && job.sequence_number.is_some() == job.sequence().is_some()
        );
        assert!(job.recorded.is_none_or(|recorded| recorded.responses.len() == recorded.count));
    }
    let (whole, outcome) = read_messages(path);
    outcome?;

    // Wherever a crash cuts a file, what can be read of it is how it began.
    let file = std::fs::OpenOptions::new().write(true).open(path).unwrap();
    file.set_len(Rng::with_seed(whole.concat().len() as u64).u64(..file.metadata().unwrap().len())).unwrap();
    assert!(whole.starts_with(&read_messages(path).0));
    Ok(())
}

fn read_messages(path: &Path) -> (Vec<Vec<u8>>, Result<()>) {
    let mut messages = Vec::new();
    let outcome = Reader::open(path).and_then(|mut reader| {
        while let Some(item) = reader.next()? {
            if let Item::Message { data, stored, .. } = item {
                assert_eq!(stored.read().as_ref(), Ok(&data));
                messages.push(data.into());
            }
        }
        Ok(())
    });
    (messages, outcome)
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let text = pick(rng, &TEXTS);
    match rng.u8(..16) {
        0 => utf16(text),
        1 => {
            let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            packer.write_all(text.as_bytes()).unwrap();
            packer.finish().unwrap()
        }
        2..9 => text.into(),
        _ => recording(rng),
    }
}

/// In any of the layouts in which another tool may have rewritten one.
fn recording(rng: &mut Rng) -> Vec<u8> {
    let options = WriteOptions::new()
        .compression(pick(rng, &[None, None, Some(Compression::Zstd), Some(Compression::Lz4)]))
        .compression_threads(0)
        .use_chunks(rng.bool())
        .calculate_chunk_crcs(rng.bool())
        .calculate_data_section_crc(rng.u8(..8) == 0)
        .emit_message_indexes(rng.bool())
        .emit_summary_records(false);
    let mut writer = options.create(Cursor::new(Vec::new())).unwrap();
    let metadata = |name: &str, entries: [(&str, u64); 2]| Metadata {
        name: name.into(),
        metadata: entries.map(|(key, value)| (key.to_owned(), value.to_string())).into(),
    };
    writer.write_metadata(&metadata("stepserve", [("format_version", 1), ("part", edgy(rng))])).unwrap();
    let channels = ["/requests", "/responses", "/ends"]
        .map(|topic| writer.add_channel(0, topic, "protobuf", &BTreeMap::new()).unwrap());
    for number in 1..rng.u64(2..7) {
        for (channel_id, message) in channels.into_iter().zip(exchange(rng, number)).take(rng.usize(1..6)) {
            let time = edgy(rng).saturating_add(number * 2000);
            let header = MessageHeader { channel_id, sequence: 0, log_time: time, publish_time: time };
            writer.write_to_known_channel(&header, &message).unwrap();
        }
        if rng.u8(..5) == 0 {
            let counts = [("requests", edgy(rng)), ("responses", edgy(rng))];
            writer.write_metadata(&metadata("stepserve.dropped", counts)).unwrap();
        }
    }
    writer.finish().unwrap();
    writer.into_inner().into_inner()
}

/// A request, a response and an end.
fn exchange(rng: &mut Rng, number: u64) -> [Vec<u8>; 3] {
    let request = match rng.u8(..8) {
        0 => AnyRequest::Generate(request::generate(rng)),
        _ => AnyRequest::Infer(request::steps(rng)),
    };
    let end = RecordedEnd {
        number,
        code: pick(rng, &[0, 0, 0, 1, 3, 9, 14]),
        position: Some(edgy(rng)),
        start_position: rng.bool().then(|| edgy(rng)),
        lifetime_microseconds: rng.bool().then(|| edgy(rng)),
        ..Default::default()
    };
    [
        RecordedRequest { number, stream: rng.u64(..2), seed: None, revision: 0, request: Some(request) }
            .encode_to_vec(),
        RecordedResponse { number, response: Some(AnyResponse::Infer(Default::default())) }.encode_to_vec(),
        end.encode_to_vec(),
    ]
}
