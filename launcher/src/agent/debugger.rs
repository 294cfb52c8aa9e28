//! An instance's standard input in a job that runs on a terminal, watched for a debugger.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::protocol::FromAgent;
use crate::sys::terminal::{self, END_OF_INPUT};

/// Parts of the prompts of pdb, pdb++ and ipdb.
const PROMPTS: [&str; 2] = ["(Pdb", "pdb>"];
/// It takes this many ticks to be sure that a reader has shown no prompt, or has stopped reading.
const SETTLING_TICKS: u32 = 2;

pub(super) struct Watch {
    instance: u32,
    terminal: File,
    /// Our end of its pseudo-terminal. Instance 0 on the launcher's host has the real terminal.
    feed: Option<OwnedFd>,
    has_debugger: bool,
    is_open: bool,
    has_asked: bool,
    /// For how many ticks it has been reading, or has not.
    streak: (bool, u32),
}

impl Watch {
    /// Also returns the instance's standard input, unless that is to be the agent's own.
    pub fn new(instance: u32, is_direct: bool) -> io::Result<(Self, Option<OwnedFd>)> {
        let (feed, theirs) = (!is_direct).then(terminal::open_pair).transpose()?.unzip();
        let terminal = match &theirs {
            Some(theirs) => terminal::reopen(theirs.as_fd())?,
            None => terminal::reopen(io::stdin().as_fd())?,
        };
        let watch = Self {
            instance,
            terminal,
            feed,
            has_debugger: false,
            is_open: false,
            has_asked: false,
            streak: (false, 0),
        };
        Ok((watch, theirs))
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// `last_output` gives the latest lines of each stream.
    pub fn tick(&mut self, last_output: impl Fn() -> [String; 2]) -> Option<FromAgent> {
        let (instance, is_reading) = (self.instance, terminal::is_awaited(&self.terminal));
        let earlier_ticks = if self.streak.0 == is_reading {
            self.streak.1
        } else {
            0
        };
        self.streak = (is_reading, earlier_ticks.saturating_add(1));
        let has_settled = self.streak.1 >= SETTLING_TICKS;
        if !is_reading {
            let has_resumed = self.is_open && has_settled;
            self.is_open &= !has_resumed;
            self.has_asked &= !has_resumed;
            return has_resumed.then_some(FromAgent::Resumed { instance });
        } else if self.has_asked {
            return None;
        }
        let output = last_output();
        let mut lines = output.iter().flat_map(|text| text.lines().rev().take(3));
        let prompt = lines.find(|line| PROMPTS.iter().any(|it| line.contains(it)));
        self.has_debugger |= prompt.is_some();
        if !self.has_debugger {
            // Only instance 0 has input of its own.
            if has_settled && instance != 0 {
                self.enter(&[]);
            }
            return None;
        }
        (self.is_open, self.has_asked) = (true, true);
        Some(FromAgent::Prompt {
            instance,
            prompt: prompt.unwrap_or_default().into(),
            is_direct: self.feed.is_none(),
        })
    }

    /// Types a line, or Ctrl-D if it is empty.
    pub fn enter(&mut self, line: &[u8]) {
        (self.has_asked, self.streak) = (false, (false, 0));
        if let Some(feed) = &self.feed {
            let _ = rustix::io::write(
                feed,
                if line.is_empty() {
                    &[END_OF_INPUT]
                } else {
                    line
                },
            );
        }
    }
}
