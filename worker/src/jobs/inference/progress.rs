//! Progress through a data set, shown only when a job takes a while.

use std::io::Write;
use std::time::{Duration, Instant};

use poprun_run::console::Console;

pub struct Progress {
    console: Console,
    started: Instant,
    shown: Instant,
    /// This instance's samples. The others' go at about the same pace.
    total: usize,
    done: usize,
}

impl Progress {
    pub fn start(console: Console, total: usize) -> Self {
        Self {
            console,
            started: Instant::now(),
            shown: Instant::now(),
            total,
            done: 0,
        }
    }

    pub fn advance(&mut self, samples: usize) {
        self.done += samples;
        let on_terminal = self.console.columns().is_some();
        if self.shown.elapsed() < Duration::from_millis(if on_terminal { 200 } else { 5000 }) {
            return;
        }
        self.shown = Instant::now();
        let share = (self.done as f64 / self.total as f64).min(1.0);
        let text = format!(
            "{:.0}%, {:.0} s left",
            100.0 * share,
            self.seconds() * (1.0 - share) / share
        );
        if on_terminal {
            let _ = write!(std::io::stderr(), "{text}\x1b[K\r");
        } else {
            self.console.note(text);
        }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }
}
