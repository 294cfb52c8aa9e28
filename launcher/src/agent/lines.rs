//! Cuts an instance's output into pieces that are worth showing.

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Holds back the start of a line until the rest comes.
#[derive(Default)]
pub(super) struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    /// What can be shown now: whole lines, a progress bar's update, or part of a huge line.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let whole = bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        let (lines, rest) = bytes.split_at(whole);
        let held = if whole == 0 { self.partial.len() } else { 0 };
        // In CRLF text, a `\r` at the very end of a read is half a line end.
        let is_update =
            rest.contains(&b'\r') && !(lines.ends_with(b"\r\n") && rest.ends_with(b"\r"));
        let shown = if is_update || held + rest.len() > MAX_LINE_BYTES {
            bytes.len()
        } else {
            whole
        };
        let mut ready = Vec::new();
        if shown > 0 {
            ready = self.take();
            ready.extend_from_slice(&bytes[..shown]);
        }
        self.partial.extend_from_slice(&bytes[shown..]);
        ready
    }

    pub fn is_holding(&self) -> bool {
        !self.partial.is_empty()
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_waits_for_its_end() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(b"on"), b"");
        assert_eq!(lines.push(b"e\ntw"), b"one\n");
        assert_eq!(lines.push(b"o\r\nthree\r"), b"two\r\n");
        assert_eq!(lines.push(b"\n\r50%"), b"three\r\n\r50%");
        assert!(!lines.is_holding());
    }

    #[test]
    fn a_line_stays_whole_up_to_the_limit() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(&vec![b'x'; MAX_LINE_BYTES]), b"");
        assert_eq!(lines.push(b"x").len(), MAX_LINE_BYTES + 1);
    }
}
