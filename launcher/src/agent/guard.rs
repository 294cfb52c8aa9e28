//! On another host the agent runs below a guard, so that either can be killed and the other
//! still cleans up. On the launcher's host, the launcher is the guard.

use std::io;
use std::process::Command;

use super::{CAUGHT, ORPHANED, clean_up, scratch_folder};
use crate::sys::{descendants, signals, spawn, title};

pub(crate) fn watch(name: &str) -> io::Result<()> {
    title::set(c"poprun-guard");
    descendants::adopt_orphans()?;
    signals::block(&CAUGHT)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args([super::REMOTE_AGENT_FLAG, name]);
    let agent = spawn::Detached {
        on_our_death: Some(ORPHANED),
        ..Default::default()
    };
    spawn::wait(agent.start(&command)?);
    clean_up(&scratch_folder(name));
    Ok(())
}
