//! The contents of a TensorBoard event file: `Event` protocol buffers in TFRecord frames.

use prost::Message;
use prost::bytes::Bytes;

use super::metrics::{Record, TEST_PREFIX};

/// The `status` of a [`SessionLog`] that marks a start.
const STATUS_START: i32 = 1;

/// TensorBoard's `Event`, with the fields that are written.
#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(bytes = "bytes", tag = 1)]
    tag: Bytes,
    /// A zero must be written too, or the entry has no value at all.
    #[prost(float, optional, tag = 2)]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

/// Appends the events that a file starts with.
pub fn append_header(out: &mut Vec<u8>) {
    let file_version = Some("brain.Event:2".into());
    append_frame(
        out,
        &Event {
            file_version,
            ..Event::default()
        },
    );
    // A start at step 0 makes TensorBoard forget the earlier files' steps. It passes over the first
    // start that it sees, and an earlier file may have had none.
    for _ in 0..2 {
        let session_log = Some(SessionLog {
            status: STATUS_START,
        });
        append_frame(
            out,
            &Event {
                session_log,
                ..Event::default()
            },
        );
    }
}

/// Turns records into events. It reuses one event, so that a step allocates nothing.
#[derive(Debug, Default)]
pub struct Encoder(Event);

impl Encoder {
    pub fn append(&mut self, out: &mut Vec<u8>, record: &Record) {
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
        (self.0.wall_time, self.0.step) = (record.time, record.step);
        let values = &mut self.0.summary.get_or_insert_default().values;
        values.clear();
        values.extend(scalars.into_iter().filter_map(|(tag, value)| {
            Some(Scalar {
                tag: tag.into(),
                value: Some(value.filter(|value| !value.is_nan())? as f32),
            })
        }));
        values.extend(record.values.iter().map(|(name, &value)| {
            let tag = match name.strip_prefix(TEST_PREFIX) {
                Some(name) => format!("test/{name}"),
                None => format!("train/{name}"),
            };
            Scalar {
                tag: tag.into(),
                value: Some(value as f32),
            }
        }));
        append_frame(out, &self.0);
    }
}

/// Appends the event's length, that length's checksum, the event, and the event's checksum.
fn append_frame(out: &mut Vec<u8>, event: &Event) {
    let length = (event.encoded_len() as u64).to_le_bytes();
    out.extend(length);
    out.extend(masked_checksum(&length));
    let start = out.len();
    event.encode(out).expect("a vector has room for any event");
    out.extend(masked_checksum(&out[start..]));
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}
