//! Reading a large table on several threads, with the result that one thread gives.
//!
//! Each part starts after a line end, which is taken for the end of a row. If that was inside
//! quotes, or the part cannot be joined to the rows before it, the first thread reads it again.

use std::collections::VecDeque;
use std::sync::{Mutex, mpsc};
use std::thread;

use anyhow::Result;

use super::cursor::Cursor;
use crate::table::scan::Scan;

/// These bytes are read first, so that every part starts with the kinds of the columns.
const HEAD_BYTES: usize = 1 << 16;
/// Small parts stay in the cache until they are joined, and let a fast core take more of them.
const PART_BYTES: usize = 1 << 18;
/// Joining the parts takes longer than more threads would save.
const THREADS_MAX: usize = 16;

type Order<'a> = Box<dyn FnOnce() + Send + 'a>;

pub fn feed(mut cursor: Cursor, threads: usize, scan: &mut Scan) -> Result<()> {
    cursor.feed(scan, cursor.rows.rest().len().saturating_sub(HEAD_BYTES))?;
    let threads = (threads.min(THREADS_MAX)).min(cursor.rows.rest().len() / PART_BYTES);
    if threads < 2 {
        return cursor.feed(scan, 0);
    }
    let (orders, queue) = mpsc::channel::<Order>();
    let queue = Mutex::new(queue);
    let next_order = || queue.lock().ok()?.recv().ok();
    thread::scope(|scope| {
        let serve = || std::iter::from_fn(next_order).for_each(|order| order());
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, serve).ok();
        match (0..threads).filter_map(spawn).count() {
            0 => cursor.feed(scan, 0),
            readers => join_parts(cursor, scan, orders, 2 * readers),
        }
    })
}

/// Has the parts read, at most `ahead` at a time, and joins them in order.
fn join_parts<'a, 'text: 'a, 'table: 'a>(
    mut cursor: Cursor<'text>,
    scan: &mut Scan<'table>,
    orders: mpsc::Sender<Order<'a>>,
    ahead: usize,
) -> Result<()> {
    let (mut upcoming, mut waiting) = (cursor.clone(), VecDeque::new());
    loop {
        while waiting.len() < ahead && !upcoming.rows.rest().is_empty() {
            // Each is a count of the bytes that are left.
            let (start, end) = (upcoming.rows.rest().len(), after_part(upcoming.rows.rest()));
            let (mut cursor, mut scan) = (upcoming.clone(), scan.fork());
            let (reply, result) = mpsc::channel();
            cursor.rows.jump(start, 0);
            // A part that gets no reply is read again below, which also reports its error.
            let _ = orders.send(Box::new(move || {
                if cursor.feed(&mut scan, end).is_ok() {
                    let _ = reply.send((cursor.rows, scan));
                }
            }));
            waiting.push_back((start, end, result));
            upcoming.rows.jump(end, 0);
        }
        let Some((start, end, result)) = waiting.pop_front() else {
            return Ok(());
        };
        match result.recv() {
            Ok((rows, part)) if cursor.rows.rest().len() == start && scan.fits(&part) => {
                let rows_before = cursor.rows.row();
                scan.join(part, rows_before)?;
                (cursor.rows).jump(rows.rest().len(), rows_before + rows.row());
            }
            _ => cursor.feed(scan, end)?,
        }
    }
}

/// How many bytes are left after the first part of `text`.
fn after_part(text: &str) -> usize {
    let rest = text.as_bytes().get(PART_BYTES..).unwrap_or_default();
    memchr::memchr(b'\n', rest).map_or(0, |line_end| rest.len() - line_end - 1)
}
