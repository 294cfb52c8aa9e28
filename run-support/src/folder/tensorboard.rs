//! TensorBoard's event file: TFRecord frames around `Event` protocol buffers.

use std::fs::{self, File};

use anyhow::{Context, Result};

use super::metrics::Record;
use crate::recovery::Folder;

/// TensorBoard reads every file with `tfevents` in its name. This is a folder's first, and the
/// later ones add a number.
pub const FILE: &str = "events.out.tfevents.0.poprun-rs";

// A key is a field's number, shifted left by three, and its wire type.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const EVENT_SESSION_LOG: u8 = 7 << 3 | 2;
const SESSION_STATUS: u8 = 1 << 3;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SIMPLE: u8 = 2 << 3 | 5;

const STATUS_START: u8 = 1;

/// Makes `events` the contents of a new file, and returns its name and its open end.
///
/// A TensorBoard that is running never goes back in a file, so each start needs one with a later
/// name. The earlier ones are emptied, and not removed: its Python reader would wait for ever for
/// a file that is gone.
pub fn publish(folder: &Folder, events: &[u8]) -> Result<(String, File)> {
    let earlier = numbers_in_use(folder)?;
    let next = earlier.iter().max().map_or(0, |&last| u64::from(last) + 1);
    let file = folder.publish_bytes(&name(next), events)?;
    for name in earlier.into_iter().map(|number| name(number.into())) {
        if fs::metadata(folder.path().join(&name)).is_ok_and(|file| file.len() > 0) {
            folder.publish_bytes(&name, b"")?;
        }
    }
    Ok((name(next), file))
}

fn name(number: u64) -> String {
    match number {
        0 => FILE.into(),
        _ => format!("{FILE}.{number:06}"),
    }
}

fn numbers_in_use(folder: &Folder) -> Result<Vec<u32>> {
    let number = |name: &str| match name.strip_prefix(FILE)? {
        "" => Some(0),
        suffix => suffix.strip_prefix('.')?.parse().ok(),
    };
    let entries = fs::read_dir(folder.path())
        .with_context(|| format!("cannot read {}", folder.path().display()))?;
    Ok(entries
        .filter_map(|entry| number(entry.ok()?.file_name().to_str()?))
        .collect())
}

pub fn append_header(out: &mut Vec<u8>) {
    let version = b"brain.Event:2";
    append_frame(out, |out| {
        out.extend([EVENT_FILE_VERSION, version.len() as u8]);
        out.extend(version);
    });
    // A start at step 0 makes TensorBoard forget the earlier files' steps. It passes over the first
    // start that it sees, and an earlier file may have had none.
    for _ in 0..2 {
        append_frame(out, |out| {
            out.extend([EVENT_SESSION_LOG, 2, SESSION_STATUS, STATUS_START]);
        });
    }
}

pub fn append_record(out: &mut Vec<u8>, record: &Record) {
    let scalars = [
        ("train/loss", Some(record.loss)),
        ("train/learning_rate", Some(record.learning_rate.into())),
        (
            "train/samples_per_second",
            Some(record.samples as f64 / record.seconds),
        ),
        ("test/loss", record.test_loss),
        ("test/accuracy", record.accuracy),
    ];
    let scalars = scalars
        .iter()
        .filter_map(|&(tag, value)| Some((tag, value? as f32)));
    // A value has two keys, the tag and its length, and an f32. Its own key and length add two.
    let value_bytes = |tag: &str| tag.len() as u64 + 7;
    append_frame(out, |out| {
        out.push(EVENT_WALL_TIME);
        out.extend(record.time.to_le_bytes());
        append_field(out, EVENT_STEP, record.step);
        let summary_bytes = scalars.clone().map(|(tag, _)| value_bytes(tag) + 2).sum();
        append_field(out, EVENT_SUMMARY, summary_bytes);
        for (tag, value) in scalars {
            append_field(out, SUMMARY_VALUE, value_bytes(tag));
            append_field(out, VALUE_TAG, tag.len() as u64);
            out.extend(tag.as_bytes());
            out.push(VALUE_SIMPLE);
            out.extend(value.to_le_bytes());
        }
    });
}

/// A key and a varint, which is the field's value or its length.
fn append_field(out: &mut Vec<u8>, key: u8, mut value: u64) {
    out.push(key);
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A length, its checksum, the payload, and the payload's checksum.
fn append_frame(out: &mut Vec<u8>, append_payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 12]);
    append_payload(out);
    let (head, payload) = out[start..].split_at_mut(12);
    let length = (payload.len() as u64).to_le_bytes();
    head[..8].copy_from_slice(&length);
    head[8..].copy_from_slice(&masked_checksum(&length));
    let checksum = masked_checksum(payload);
    out.extend(checksum);
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}
