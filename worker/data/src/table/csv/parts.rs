//! Reading a large table on several threads, with the result that one thread gives.
//!
//! Each thread starts after a line end, which it takes for the end of a row. If that was inside
//! quotes, or its part cannot be joined to the rows before it, the first thread reads it again.

use std::thread;

use anyhow::Result;

use super::cursor::Cursor;
use crate::table::scan::Scan;

/// These bytes are read first, so that every part starts with the kinds of the columns.
const HEAD_BYTES: usize = 1 << 16;
const PART_BYTES_MIN: usize = 1 << 18;
/// Joining the parts takes longer than more threads would save.
const PARTS_MAX: usize = 16;

pub fn feed(mut cursor: Cursor, threads: usize, scan: &mut Scan) -> Result<()> {
    cursor.feed(scan, cursor.rows.rest().len().saturating_sub(HEAD_BYTES))?;
    let ends = part_ends(cursor.rows.rest(), threads.min(PARTS_MAX));
    thread::scope(|scope| {
        let spawn = |bounds: &[usize]| {
            let (mut cursor, mut scan, end) = (cursor.clone(), scan.fork(), bounds[1]);
            cursor.rows.jump(bounds[0], 0);
            let read = move || {
                cursor
                    .feed(&mut scan, end)
                    .ok()
                    .map(|()| (cursor.rows, scan))
            };
            thread::Builder::new().spawn_scoped(scope, read).ok()
        };
        let parts = Vec::from_iter(ends.windows(2).map(spawn));
        cursor.feed(scan, ends[0])?;
        for (part, bounds) in parts.into_iter().zip(ends.windows(2)) {
            match part.and_then(|part| part.join().ok()?) {
                Some((rows, part)) if cursor.rows.rest().len() == bounds[0] && scan.fits(&part) => {
                    let rows_before = cursor.rows.row();
                    scan.join(part, rows_before)?;
                    (cursor.rows).jump(rows.rest().len(), rows_before + rows.row());
                }
                _ => cursor.feed(scan, bounds[1])?,
            }
        }
        Ok(())
    })
}

/// How many bytes are left after each part. There is at least one part.
fn part_ends(text: &str, most: usize) -> Vec<usize> {
    let count = most.min(text.len() / PART_BYTES_MIN).max(1);
    let end = |part: usize| {
        let rest = &text.as_bytes()[text.len() / count * part..];
        memchr::memchr(b'\n', rest).map_or(0, |line_end| rest.len() - line_end - 1)
    };
    (1..count).map(end).chain([0]).collect()
}
