//! What the processes above this one show of a scheduler that its variables do not.

/// The fields of `/proc/PID/stat` that follow the name.
const PARENT: usize = 1;
const GROUP: usize = 2;

fn field(pid: &str, index: usize) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(index)?.into())
}

pub(super) fn group_of(pid: &str) -> Option<String> {
    field(pid, GROUP)
}

/// The word after `option` on the command line of the nearest ancestor that has it. MPICH's proxy
/// is told the address of its `mpiexec` there.
pub(super) fn option_value(option: &str) -> Option<String> {
    let mut ancestors = std::iter::successors(field("self", PARENT), |pid| field(pid, PARENT));
    ancestors.find_map(|pid| {
        let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = line.split('\0').skip_while(|&word| word != option);
        words.nth(1).map(String::from)
    })
}
