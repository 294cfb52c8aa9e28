//! Gives the lines that the user types to the instance whose debugger waits for them.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::net::unix::pipe::Receiver;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::output::{Console, Notes};
use crate::protocol::{FromAgent, Outbox, ToAgent};
use crate::silence::until;
use crate::sys::terminal;

/// After a line, an instance has this long to ask for the next before another gets its turn.
const TURN_LINGERS: Duration = Duration::from_millis(600);
/// An agent looks for prompts four times a second.
const NOTICE_TAKES: Duration = Duration::from_millis(400);
/// A job in the background cannot read its terminal.
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// It reads the terminal only while an instance waits, so it takes nothing from the shell.
#[derive(Default)]
pub(crate) struct Keyboard(Option<mpsc::UnboundedSender<(u32, Option<Reader>)>>);

struct Reader {
    instance: u32,
    kind: Kind,
    prompt: String,
    agent: Outbox<ToAgent>,
}

/// In the order in which they get the keyboard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// A debugger that reads the terminal itself.
    Direct,
    Debugger,
    /// Instance 0 on another host, which gets whatever no debugger wants.
    Program,
}

impl Keyboard {
    /// Takes note of a message from `agent`, if it bears on the keyboard.
    pub fn hear(&mut self, message: &FromAgent, agent: &Outbox<ToAgent>, console: &Console) {
        let (instance, wish) = match message {
            FromAgent::Prompt {
                instance,
                prompt,
                is_direct,
            } => {
                let kind = if *is_direct {
                    Kind::Direct
                } else {
                    Kind::Debugger
                };
                (*instance, Some((kind, prompt.clone())))
            }
            FromAgent::WantKeyboard => (0, Some((Kind::Program, String::new()))),
            FromAgent::Resumed { instance } | FromAgent::Exited { instance, .. } => {
                (*instance, None)
            }
            _ => return,
        };
        if wish.is_some() && self.0.is_none() {
            let (sender, news) = mpsc::unbounded_channel();
            tokio::task::spawn_local(serve(news, console.notes()));
            self.0 = Some(sender);
        }
        let reader = wish.map(|(kind, prompt)| Reader {
            instance,
            kind,
            prompt,
            agent: agent.clone(),
        });
        if let Some(sender) = &self.0 {
            let _ = sender.send((instance, reader));
        }
    }
}

async fn serve(mut news: mpsc::UnboundedReceiver<(u32, Option<Reader>)>, notes: Notes) {
    let opened = terminal::reopen(io::stdin().as_fd());
    let terminal = match opened.and_then(Receiver::from_file_unchecked) {
        Ok(terminal) => terminal,
        Err(error) => return notes.add(format!("poprun-rs: cannot read the terminal: {error}")),
    };
    let (mut readers, mut line) = (Vec::<Reader>::new(), [0; 4096]);
    let (mut holder, mut lingers_until, mut has_waited) = (0, None, false);
    loop {
        let has_turn = |it: &(usize, &Reader)| lingers_until.is_none() || it.1.instance == holder;
        let rank = |it: &(usize, &Reader)| (it.1.kind, it.1.instance != holder);
        let next = readers.iter().enumerate().filter(has_turn).min_by_key(rank);
        if let Some((_, reader)) = next.filter(|(_, it)| it.instance != holder) {
            holder = reader.instance;
            notes.add(format!(
                "poprun-rs: the keyboard is now instance {holder}'s"
            ));
            notes.prompt(holder, &reader.prompt);
        }
        let place = next
            .filter(|(_, it)| it.kind != Kind::Direct)
            .map(|it| it.0);
        tokio::select! {
            biased;
            news = news.recv() => {
                let Some((instance, reader)) = news else { return };
                let is_program = reader.as_ref().is_some_and(|it| it.kind == Kind::Program);
                readers.retain(|it| it.instance != instance || (it.kind == Kind::Program && !is_program));
                readers.extend(reader);
            }
            () = until(lingers_until) => lingers_until = None,
            _ = terminal.readable(), if place.is_some() => {
                // The line may be for a prompt that an agent has yet to notice.
                if place.is_some_and(|it| readers[it].kind == Kind::Program) && !has_waited {
                    sleep(NOTICE_TAKES).await;
                    has_waited = true;
                    continue;
                }
                has_waited = false;
                let read = terminal.try_read(&mut line);
                if let (Ok(length), Some(place)) = (&read, place) {
                    let bytes = line[..*length].to_vec();
                    readers[place].agent.send(ToAgent::Typed { instance: holder, bytes });
                    if readers[place].kind == Kind::Debugger {
                        readers.remove(place);
                        lingers_until = Some(Instant::now() + TURN_LINGERS);
                    }
                }
                if read.map_or_else(|error| error.kind() != io::ErrorKind::WouldBlock, |it| it == 0) {
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }
}
