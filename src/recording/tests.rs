//! Files put together byte by byte, as the MCAP specification lays them out.

use mcap::MAGIC;
use mcap::records::op;

use super::{Item, Reader};
use crate::api::Result;

fn record(opcode: u8, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    [&[opcode][..], &body.len().to_le_bytes(), &body].concat()
}

fn sized(data: impl AsRef<[u8]>) -> Vec<u8> {
    [&(data.as_ref().len() as u32).to_le_bytes(), data.as_ref()].concat()
}

fn message(data: &str) -> Vec<u8> {
    record(op::MESSAGE, &[&[1, 0], &[0; 20], data.as_bytes()])
}

/// `extension` stands for the fields of a later version of the format.
fn chunk(compression: &str, unpacked_bytes: usize, stored: &[u8], extension: &[u8]) -> Vec<u8> {
    let [unpacked_bytes, stored_bytes] = [unpacked_bytes, stored.len()].map(usize::to_le_bytes);
    record(
        op::CHUNK,
        &[&[0; 16], &unpacked_bytes, &[0; 4], &sized(compression), &stored_bytes, stored, extension],
    )
}

fn plain(records: &[u8]) -> Vec<u8> {
    chunk("", records.len(), records, &[])
}

fn packed(records: &[u8]) -> Vec<u8> {
    chunk("zstd", records.len(), &zstd::encode_all(records, 1).unwrap(), &[])
}

/// The messages of a closed file that holds `records`.
fn read(records: &[u8]) -> Result<Vec<String>> {
    let label =
        record(op::METADATA, &[&sized("stepserve"), &sized([sized("format_version"), sized("1")].concat())]);
    let channel = record(op::CHANNEL, &[&[1, 0, 0, 0], &sized("/requests"), &sized("protobuf"), &sized("")]);
    let folder = tempfile::tempdir().unwrap();
    let (path, end) = (folder.path().join("file"), record(op::DATA_END, &[&[0; 4]]));
    std::fs::write(&path, [MAGIC, &label, &channel, records, &end, MAGIC].concat()).unwrap();
    let (mut reader, mut messages) = (Reader::open(&path)?, Vec::new());
    while let Some(Item::Message { stored, .. }) = reader.next()? {
        messages.push(String::from_utf8(stored.read()?.into()).unwrap());
    }
    Ok(messages)
}

#[test]
fn added_fields_and_other_kinds_of_record_are_passed_over() {
    let records = [message("a"), record(0x80, &[b"private"]), record(op::ATTACHMENT, &[&[0; 34]])].concat();
    let file = [chunk("", records.len(), &records, &message("not one")), packed(&records), message("b")];
    assert_eq!(read(&file.concat()).unwrap(), ["a", "a", "b"]);
}

#[test]
fn a_length_that_the_data_does_not_bear_out_is_damage() {
    let endless = [&[op::MESSAGE][..], &(1u64 << 50).to_le_bytes(), &[0; 30]].concat();
    let stored = zstd::encode_all(&message("a")[..], 1).unwrap();
    for (records, cause) in [
        (plain(&endless), "malformed"),
        (packed(&endless), "malformed"),
        (record(op::METADATA, &[&[0xFF; 8]]), "malformed"),
        (chunk("zstd", 1 << 50, &stored, &[]), "the limit is"),
        (chunk("zstd", 100, &stored, &[]), "100 bytes, got 32"),
        (chunk("lz4", 32, &stored, &[]), "cannot be unpacked"),
        (chunk("brotli\n", 32, &stored, &[]), "got `brotli\\n`"),
    ] {
        let error = read(&records).unwrap_err().to_string();
        assert!(error.contains("damaged after byte") && error.contains(cause), "{error}");
    }
}
