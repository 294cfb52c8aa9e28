//! Puts tags on lines, and keeps two sources off the same line.

use super::Tags;
use crate::protocol::Stream;

const ERASE_LINE: &[u8] = b"\r\x1b[K";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source<'a> {
    /// With the tag that `--tee` gives it.
    Instance(u32, Option<&'a str>),
    Launcher,
}

/// A line that has been begun and not ended.
#[derive(Clone, Copy)]
struct OpenLine {
    /// `None` is the launcher.
    instance: Option<u32>,
    stream: Stream,
    /// It has had a `\r`, as a progress bar has.
    is_redrawn: bool,
    /// A `\r` came last, so that what follows overwrites the tag.
    is_at_start: bool,
}

pub(super) struct Screen {
    tags: Tags,
    /// Both streams go to one terminal or file, and so share a line.
    is_shared: bool,
    is_terminal: [bool; 2],
    open: [Option<OpenLine>; 2],
}

impl Screen {
    pub fn new(tags: Tags, is_shared: bool, is_terminal: [bool; 2]) -> Self {
        Self {
            tags,
            is_shared,
            is_terminal,
            open: [None; 2],
        }
    }

    /// What to write to `stream` for these bytes.
    pub fn render(&mut self, source: Source, stream: Stream, bytes: &[u8]) -> Vec<u8> {
        let (instance, tag) = match source {
            Source::Launcher => (None, String::new()),
            Source::Instance(index, Some(tag)) if self.tags != Tags::None => {
                (Some(index), tag.into())
            }
            Source::Instance(index, _) => (Some(index), self.tags.of(index, stream)),
        };
        // On a terminal, the instances' progress bars take turns on one line.
        let redraws = self.is_terminal[stream as usize] && bytes.starts_with(b"\r");
        let mut text = Vec::with_capacity(bytes.len() + tag.len() + 1);
        let open = self.open_line(stream);
        // Without tags, an instance's two streams may continue each other's line. A program that
        // has wiped its progress bar on one expects to print over it on the other.
        let is_anothers = |line: &mut OpenLine| {
            line.instance != instance || (line.stream != stream && !tag.is_empty())
        };
        match open.take_if(is_anothers) {
            Some(line) if redraws && line.is_redrawn => text.extend_from_slice(ERASE_LINE),
            Some(_) => text.push(b'\n'),
            None => {}
        }
        for part in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let is_only_an_ending = matches!(part, b"\n" | b"\r");
            if open.is_none_or(|line| line.is_at_start && !is_only_an_ending) {
                text.extend_from_slice(tag.as_bytes());
            }
            text.extend_from_slice(part);
            *open = (!part.ends_with(b"\n")).then_some(OpenLine {
                instance,
                stream,
                is_redrawn: part.ends_with(b"\r") || open.is_some_and(|it| it.is_redrawn),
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
        let mut screen = Screen::new(tags, is_shared, [false; 2]);
        let render = |&(index, stream, text): &(u32, Stream, &str)| {
            screen.render(Source::Instance(index, None), stream, text.as_bytes())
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
