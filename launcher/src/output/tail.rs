//! The end of a stream, kept for a failure report.

const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 20;

#[derive(Default)]
pub(crate) struct Tail {
    bytes: Vec<u8>,
}

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes
            .extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.bytes
            .drain(..self.bytes.len().saturating_sub(TAIL_BYTES));
    }

    /// The last lines as a terminal would have left them, without blank ones.
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes);
        let as_left = |line| str::rsplit(line, '\r').find(|part| !part.trim().is_empty());
        let lines: Vec<&str> = text.lines().filter_map(as_left).collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_bounded_and_shows_a_progress_bar_once() {
        let mut tail = Tail::default();
        tail.push(&b"old\n".repeat(5000));
        tail.push(b"1%\r2%\r\n\nboom \xff");
        assert!(tail.text().ends_with("old\n2%\nboom \u{fffd}"));
        assert_eq!(
            (tail.text().lines().count(), tail.bytes.len()),
            (TAIL_LINES, TAIL_BYTES)
        );
    }
}
