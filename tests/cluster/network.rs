//! Three hosts made of namespaces, joined to each other and to nothing else.
//!
//! They are as awkward as real ones. Each host's own name resolves to 127.0.1.1, each has a
//! bridge with the same address listed first, and two networks join them: `eth0` in
//! 192.0.2.0/24, to which the names resolve, and `eth1` in 198.51.100.0/24.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::common::{BINARY, Run, Running, all_processes, command};

/// Launchers usually run on `front`. Host `i` has the addresses that end in `i + 1`.
const HOSTS: [&str; 3] = ["front", "a", "b"];

const MAKE_KEYS: &str = r#"
    ssh-keygen -q -t ed25519 -N '' -f key
    echo "* $(cat key.pub)" >known_hosts
    printf '%s\n' "IdentityFile $PWD/key" "UserKnownHostsFile $PWD/known_hosts" \
        "KexAlgorithms curve25519-sha256" "SendEnv POPRUN_TEST_JOB" >ssh_config
    printf '%s\n' "HostKey $PWD/key" "AuthorizedKeysFile $PWD/key.pub" "StrictModes no" \
        "PasswordAuthentication no" "PidFile none" "AcceptEnv POPRUN_TEST_JOB" \
        "SetEnv HOME=$PWD" >sshd_config"#;

const START_SWITCH: &str = "
    for network in 0 1; do ip link add switch$network up type bridge; done
    echo ready; exec sleep 3600";

/// `$0` is the host's name, `$1` its number and `$2` the pid of the switch.
const START_HOST: &str = r#"
    hostname $0
    { echo 127.0.0.1 localhost; echo 127.0.1.1 $0
      printf '%s\n' '192.0.2.1 front' '192.0.2.2 a' '192.0.2.3 b' | grep -v " $0$"; } >hosts.$0
    mount --bind hosts.$0 /etc/hosts
    mount --bind ssh_config /etc/ssh/ssh_config
    mount -t tmpfs none /dev/shm
    mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd
    ip link set lo up
    ip link add docker0 up type bridge && ip address add 203.0.113.1/24 dev docker0
    for network in 0 1; do
        ip link add eth$network type veth peer name port$1-$network netns $2
        ip link set eth$network up
        nsenter -n -t $2 ip link set port$1-$network master switch$network up
    done
    ip address add 192.0.2.$1/24 dev eth0
    ip address add 198.51.100.$1/24 dev eth1
    exec /usr/sbin/sshd -D -e -f "$PWD/sshd_config""#;

/// The namespaces last as long as their processes, which end when this is dropped.
pub struct Network {
    hosts: Vec<Running>,
    switch: Running,
    folder: TempDir,
}

impl Network {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = |program: &str, options: &str, script: &str| {
            let mut shell = command(program, options);
            shell.arg(script).current_dir(&folder);
            shell
        };
        script("sh", "-ec", MAKE_KEYS).run().succeeds();
        let switch = script("unshare", "--net sh -ec", START_SWITCH).start();
        switch.wait_for_output("ready", 1);
        let start_host = |(name, number): (&str, u32)| {
            let mut host = script("unshare", "--net --uts --mount sh -ec", START_HOST);
            host.args([name, &number.to_string(), &switch.pid().to_string()])
                .start()
        };
        let hosts: Vec<_> = HOSTS.into_iter().zip(1..).map(start_host).collect();
        hosts
            .iter()
            .for_each(|host| host.wait_for_output("listening on 0.0.0.0", 1));
        Self {
            hosts,
            switch,
            folder,
        }
    }

    /// The working folder of commands, which every host can see.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The binary on `front`, where plain `ssh` reaches the other hosts.
    pub fn poprun(&self, line: &str) -> Command {
        self.on("front", BINARY, line)
    }

    pub fn on(&self, host: &str, program: impl AsRef<OsStr>, line: &str) -> Command {
        let mut nsenter = command(
            "nsenter",
            &format!(
                "--net --uts --mount -t {}",
                self.hosts[index_of(host)].pid()
            ),
        );
        nsenter
            .arg(format!("--wdns={}", self.folder().display()))
            .arg(program)
            .args(line.split_whitespace());
        nsenter
    }

    /// From now on the host's packets vanish, and nobody is told.
    pub fn cut(&self, host: &str) {
        self.plug(host, |_| "nomaster".into());
    }

    pub fn mend(&self, host: &str) {
        self.plug(host, |network| format!("master switch{network}"));
    }

    fn plug(&self, host: &str, setting: impl Fn(u32) -> String) {
        for network in 0..2 {
            let port = format!("port{}-{network}", index_of(host) + 1);
            self.on_switch("ip", &format!("link set {port} {}", setting(network)))
                .run()
                .succeeds();
        }
    }

    /// Host `i` hangs on `port{i + 1}-0` there, and on `port{i + 1}-1`.
    pub fn on_switch(&self, program: impl AsRef<OsStr>, line: &str) -> Command {
        let mut nsenter = command("nsenter", &format!("--net -t {}", self.switch.pid()));
        nsenter.arg(program).args(line.split_whitespace());
        nsenter
    }

    pub fn is_on(&self, host: &str, process: Pid) -> bool {
        namespace(process) == namespace(self.hosts[index_of(host)].pid())
    }

    pub fn bytes_received(&self, host: &str, interface: &str) -> u64 {
        let table = std::fs::read_to_string(format!(
            "/proc/{}/net/dev",
            self.hosts[index_of(host)].pid()
        ))
        .unwrap();
        table
            .split_once(&format!("{interface}:"))
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

/// An sshd that serves a connection which was cut would stay for hours.
impl Drop for Network {
    fn drop(&mut self) {
        let ours: Vec<_> = self
            .hosts
            .iter()
            .filter_map(|host| namespace(host.pid()))
            .collect();
        for pid in
            all_processes().filter(|&pid| namespace(pid).is_some_and(|its| ours.contains(&its)))
        {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

fn namespace(process: Pid) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{process}/ns/net")).ok()
}

fn index_of(host: &str) -> usize {
    HOSTS
        .iter()
        .position(|&name| name == host)
        .expect("it is one of the hosts")
}
