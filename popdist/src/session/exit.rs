//! Leaving the job, also when the program exits without dropping its communicator.

use std::{
    sync::{Mutex, Once, mpsc as blocking},
    time::Duration,
};

use tokio::sync::mpsc::{UnboundedSender, WeakUnboundedSender};

use super::command::Command;
use crate::net::fork::Origin;

const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

static SESSIONS: Mutex<Vec<(Origin, WeakUnboundedSender<Command>)>> = Mutex::new(Vec::new());

/// A goodbye tells the coordinator that this instance did not die.
pub fn leave(commands: &UnboundedSender<Command>, with_goodbye: bool) {
    let (_done, ended) = blocking::channel();
    let command = Command::Leave {
        with_goodbye,
        _done,
    };
    if commands.send(command).is_ok() {
        ended.recv_timeout(LEAVE_TIMEOUT).ok();
    }
}

pub fn say_goodbye_at_exit(commands: &UnboundedSender<Command>) {
    static INSTALL: Once = Once::new();
    // SAFETY: the handler is a plain function, and other threads still run while it does.
    INSTALL.call_once(|| unsafe {
        libc::atexit(at_exit);
    });
    let mut sessions = crate::mutex::lock(&SESSIONS);
    sessions.retain(|(_, commands)| commands.strong_count() > 0);
    sessions.push((Origin::here(), commands.downgrade()));
}

extern "C" fn at_exit() {
    // In a forked child, the lock may be held for ever.
    let Ok(sessions) = SESSIONS.try_lock() else {
        return;
    };
    let ours = sessions.iter().filter(|(origin, _)| origin.is_here());
    for commands in ours.filter_map(|(_, commands)| commands.upgrade()) {
        leave(&commands, true);
    }
}
