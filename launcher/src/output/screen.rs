//! Puts tags on lines, and keeps two sources off the same line.

use super::Tags;
use crate::protocol::Stream;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Instance(u32),
    Launcher,
}

/// A line that has been begun and not ended.
#[derive(Clone, Copy)]
struct OpenLine {
    source: Source,
    stream: Stream,
    /// A `\r` came last, so that what follows overwrites the tag.
    is_at_start: bool,
}

pub(super) struct Screen {
    tags: Tags,
    /// Both streams go to one terminal or file, and so share a line.
    is_shared: bool,
    open: [Option<OpenLine>; 2],
}

impl Screen {
    pub fn new(tags: Tags, is_shared: bool) -> Self {
        Self {
            tags,
            is_shared,
            open: [None; 2],
        }
    }

    /// What to write to `stream` for these bytes.
    pub fn render(&mut self, source: Source, stream: Stream, bytes: &[u8]) -> Vec<u8> {
        let tag = match (source, self.tags) {
            (Source::Launcher, _) | (_, Tags::None) => String::new(),
            (Source::Instance(index), Tags::Index) => format!("[{index}] "),
            (Source::Instance(index), Tags::Poprun) => format!("[1,{index}]<{}>:", stream.name()),
        };
        let mut text = Vec::with_capacity(bytes.len() + tag.len() + 1);
        let open = self.open_line(stream);
        // Without tags, an instance's two streams may continue each other's line. A program that
        // has wiped its progress bar on one expects to print over it on the other.
        let is_anothers = |line: &mut OpenLine| {
            line.source != source || (line.stream != stream && !tag.is_empty())
        };
        if open.take_if(is_anothers).is_some() {
            text.push(b'\n');
        }
        for part in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let is_only_an_ending = matches!(part, b"\n" | b"\r");
            if open.is_none_or(|line| line.is_at_start && !is_only_an_ending) {
                text.extend_from_slice(tag.as_bytes());
            }
            text.extend_from_slice(part);
            *open = (!part.ends_with(b"\n")).then_some(OpenLine {
                source,
                stream,
                is_at_start: part.ends_with(b"\r"),
            });
        }
        text
    }

    /// What to write to `stream` at the end. Untagged output is left exactly as it came.
    pub fn end_tagged_line(&mut self, stream: Stream) -> &'static [u8] {
        if self.tags != Tags::None && self.open_line(stream).take().is_some() {
            b"\n"
        } else {
            b""
        }
    }

    fn open_line(&mut self, stream: Stream) -> &mut Option<OpenLine> {
        &mut self.open[if self.is_shared { 0 } else { stream as usize }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Stream::{Stderr, Stdout};

    fn shown(tags: Tags, is_shared: bool, pieces: &[(u32, Stream, &str)]) -> String {
        let mut screen = Screen::new(tags, is_shared);
        let render = |&(index, stream, text): &(u32, Stream, &str)| {
            screen.render(Source::Instance(index), stream, text.as_bytes())
        };
        String::from_utf8(pieces.iter().flat_map(render).collect()).unwrap()
    }

    #[test]
    fn every_line_and_every_update_is_tagged() {
        let pieces = [
            (0, Stdout, "a\n\nb\r\n1%\r"),
            (0, Stdout, "2%"),
            (0, Stdout, " done\n"),
        ];
        assert_eq!(
            shown(Tags::Index, false, &pieces),
            "[0] a\n[0] \n[0] b\r\n[0] 1%\r[0] 2% done\n"
        );
    }

    #[test]
    fn an_unfinished_line_is_ended_before_another_speaks() {
        let pieces = [(0, Stdout, "a"), (1, Stdout, "b\n"), (0, Stdout, "c\n")];
        assert_eq!(shown(Tags::Index, false, &pieces), "[0] a\n[1] b\n[0] c\n");
        assert_eq!(shown(Tags::None, false, &pieces), "a\nb\nc\n");
    }

    #[test]
    fn streams_disturb_each_other_only_in_a_shared_file() {
        let pieces = [(3, Stdout, "a"), (3, Stderr, "b\n")];
        assert_eq!(
            shown(Tags::Poprun, true, &pieces),
            "[1,3]<stdout>:a\n[1,3]<stderr>:b\n"
        );
        assert_eq!(shown(Tags::Index, false, &pieces), "[3] a[3] b\n");
    }
}
