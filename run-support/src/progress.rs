//! Progress: a bar on a terminal, a plain line now and then elsewhere.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::time::{Duration, Instant};

use crate::console::Console;

const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR_WIDTH_MAX: usize = 30;

/// Where a run stands.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub epoch: u64,
    pub epochs: u64,
    pub step: u64,
    pub steps: u64,
    /// NaN if there is none to show.
    pub loss: f64,
    pub samples_per_second: f64,
}

#[derive(Debug)]
pub struct Progress {
    console: Console,
    started: Instant,
    first_step: u64,
    shown: Option<Instant>,
    /// The line's buffer is reused, so that a step allocates nothing.
    text: String,
    line: String,
}

impl Progress {
    pub fn new(console: Console, first_step: u64) -> Self {
        Self {
            console,
            started: Instant::now(),
            first_step,
            shown: None,
            text: String::with_capacity(256),
            line: String::with_capacity(512),
        }
    }

    /// Shows the first step, and later ones when it is time.
    pub fn update(&mut self, status: &Status) {
        let columns = self.console.columns();
        let interval = if columns.is_some() {
            BAR_INTERVAL
        } else {
            LINE_INTERVAL
        };
        if !self.console.speaks() || self.shown.is_some_and(|shown| shown.elapsed() < interval) {
            return;
        }
        self.shown = Some(Instant::now());
        let left = (status.steps - status.step) as f64 / (status.step - self.first_step) as f64;
        let seconds_left = (self.started.elapsed().as_secs_f64() * left).ceil() as u64;
        self.render(status, seconds_left, columns)
            .expect("a string takes any text");
        let _ = std::io::stderr().write_all(self.line.as_bytes());
    }

    fn render(
        &mut self,
        status: &Status,
        seconds_left: u64,
        columns: Option<usize>,
    ) -> fmt::Result {
        let Status {
            epoch,
            epochs,
            step,
            steps,
            loss,
            samples_per_second,
        } = *status;
        let Self { text, line, .. } = self;
        text.clear();
        line.clear();
        write!(text, "epoch {epoch}/{epochs}  step {step}/{steps}  ")?;
        if !loss.is_nan() {
            write!(text, "loss {loss:.4}  ")?;
        }
        write!(
            text,
            "{samples_per_second:.0} samples/s  {} left",
            Clock(seconds_left)
        )?;
        let Some(columns) = columns else {
            return writeln!(line, "{text}");
        };
        // A line that fills the last column wraps, and could not be drawn over.
        text.truncate(columns.saturating_sub(1));
        let width = columns.saturating_sub(text.len() + 4).min(BAR_WIDTH_MAX);
        let done = (width as f64 * step as f64 / steps as f64) as usize;
        if width >= 5 {
            write!(line, "[{:=<done$}{:rest$}] ", "", "", rest = width - done)?;
        }
        // The cursor goes back at once, so that whatever is printed next starts a clean line.
        write!(line, "{text}\x1b[K\r")
    }
}

/// Seconds as `m:ss` or `h:mm:ss`.
struct Clock(u64);

impl fmt::Display for Clock {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.0 / 3600, self.0 / 60 % 60, self.0 % 60) {
            (0, minutes, seconds) => write!(out, "{minutes}:{seconds:02}"),
            (hours, minutes, seconds) => write!(out, "{hours}:{minutes:02}:{seconds:02}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(columns: Option<usize>) -> String {
        let status = Status {
            epoch: 2,
            epochs: 3,
            step: 50,
            steps: 100,
            loss: 0.25,
            samples_per_second: 1234.4,
        };
        let mut progress = Progress::new(Console::new(true, false), 0);
        progress.render(&status, 3725, columns).unwrap();
        progress.line
    }

    #[test]
    fn a_terminal_gets_a_bar_and_a_pipe_a_plain_line() {
        let text = "epoch 2/3  step 50/100  loss 0.2500  1234 samples/s  1:02:05 left";
        assert_eq!(rendered(None), format!("{text}\n"));
        assert_eq!(rendered(Some(79)), format!("[=====     ] {text}\x1b[K\r"));
    }

    #[test]
    fn the_bar_never_wraps() {
        for columns in 1..200 {
            assert!(rendered(Some(columns)).trim_end_matches("\x1b[K\r").len() < columns);
        }
    }
}
