use std::io::{Read, repeat};

use super::testing::{entry, file, string, tensor};
use super::*;

const F32: u32 = 0;
const Q8_0: u32 = 8;

fn read(file: &[u8]) -> Result<Header, String> {
    Header::read(file, file.len() as u64)
}

fn raw_entry(type_id: u32, bytes: &[u8]) -> Vec<u8> {
    [&string("k")[..], &type_id.to_le_bytes(), bytes].concat()
}

fn array_of(type_id: u32, length: u64) -> Vec<u8> {
    raw_entry(9, &[&type_id.to_le_bytes()[..], &length.to_le_bytes()].concat())
}

fn example() -> Vec<u8> {
    let entries = [
        entry("count", &Value::Integer(-3)),
        entry("names", &Value::Strings(["a", "", "é"].into_iter().collect())),
    ];
    file(&entries, &[tensor("b", &[2, 32], Q8_0, 32), tensor("a", &[3], F32, 0)], 100)
}

#[test]
fn tensors_have_pytorchs_shapes_and_offsets_from_the_start() {
    let file = example();
    let expected =
        TensorInfo { shape: vec![2, 32], type_name: "Q8_0", offset: file.len() as u64 - 68, bytes: 68 };
    assert_eq!(read(&file).unwrap().tensors["b"], expected);
}

#[test]
fn numbers_of_every_width_keep_their_value() {
    let value = |type_id, bytes: &[u8]| {
        read(&file(&[raw_entry(type_id, bytes)], &[], 0)).unwrap().metadata["k"].clone()
    };
    for (unsigned, bytes) in [(0, 1), (2, 2), (4, 4), (10, 8)] {
        assert_eq!(value(unsigned, &vec![255; bytes]), Value::Integer((1 << (8 * bytes)) - 1));
        assert_eq!(value(unsigned + 1, &vec![255; bytes]), Value::Integer(-1));
    }
    assert_eq!(value(6, &1.5f32.to_le_bytes()), Value::Float(1.5));
    assert_eq!(value(12, &0.1f64.to_le_bytes()), Value::Float(0.1));
}

#[test]
fn getters_name_the_key() {
    let header = read(&example()).unwrap();
    assert_eq!(Vec::from_iter(header.require::<&Strings>("names").unwrap().iter()), ["a", "", "é"]);
    assert_eq!(header.get("count"), Ok(Some(-3.0)));
    assert_eq!(header.get::<bool>("other"), Ok(None));
    assert_eq!(header.require::<&str>("other").unwrap_err(), "`other` is missing: expected a string");
    assert_eq!(
        header.get::<usize>("count").unwrap_err(),
        "`count`: expected an integer that is not negative, got -3"
    );
}

#[test]
fn fingerprint_follows_the_header() {
    let of = |number| read(&file(&[entry("k", &Value::Integer(number))], &[], 0)).unwrap().fingerprint;
    assert!(of(1) == of(1) && of(1) != of(2));
}

#[test]
fn file_cut_anywhere_is_called_truncated() {
    let file = example();
    for length in 1..file.len() {
        assert!(read(&file[..length]).unwrap_err().contains("truncated"), "{length}");
    }
}

#[test]
fn each_fault_is_named() {
    let keys = |entries: &[Vec<u8>]| file(entries, &[], 0);
    let tensors = |tensors: &[Vec<u8>]| file(&[], tensors, 256);
    for (file, cause) in [
        (vec![], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS pointer"),
        (b"<!DOCTYPE html>".into(), "not a GGUF file"),
        (b"tjgg\x03\0\0\0".into(), "older GGML format"),
        (b"GGUF\x01\0\0\0".into(), "version 1 is not supported"),
        (b"GGUF\0\0\0\x03".into(), "big-endian"),
        ([&b"GGUF\x02\0\0\0"[..], &[255; 16]].concat(), "at most 65536 keys"),
        (keys(&[raw_entry(7, &[1]), raw_entry(7, &[1])]), "the key `k` appears twice"),
        (keys(&[raw_entry(13, &[])]), "key `k`: damaged: expected a value type"),
        (keys(&[raw_entry(8, &[255; 8])]), "truncated"),
        (keys(&[array_of(10, 1 << 61)]), "truncated"),
        (keys(&[array_of(9, 1)]), "arrays of arrays"),
        (keys(&[entry("general.alignment", &Value::Integer(0))]), "a power of two, got 0"),
        (tensors(&[tensor("a", &[1], F32, 0), tensor("a", &[1], F32, 32)]), "the tensor `a` appears twice"),
        (tensors(&[tensor("a", &[9], F32, 0), tensor("b", &[1], F32, 32)]), "offset of 36 or more"),
        (tensors(&[tensor("a", &[1], F32, 4)]), "a multiple of 32, got 4"),
        (tensors(&[tensor("a", &[64], F32, u64::MAX - 31)]), "truncated"),
        (tensors(&[tensor("a", &[1 << 32, 1 << 32, 0], F32, 0)]), "too large"),
        (tensors(&[tensor("a", &[1; 5], F32, 0)]), "at most 4 dimensions"),
        (tensors(&[tensor("a", &[32, 1], Q8_0, 0)]), "whole Q8_0 blocks"),
        (tensors(&[tensor("a", &[1], 4, 0)]), "tensor `a`: the type with the number 4"),
    ] {
        let error = read(&file).unwrap_err();
        assert!(error.contains(cause), "expected {cause}, got {error}");
    }
}

#[test]
fn large_file_does_not_excuse_a_large_header() {
    for (entry, cause) in [
        (raw_entry(8, &(1u64 << 30).to_le_bytes()), "a header of at most"),
        (array_of(0, 1 << 24), "array elements"),
    ] {
        let error = Header::read(file(&[entry], &[], 0).chain(repeat(0)), 1 << 40).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
