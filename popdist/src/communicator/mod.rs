//! The public face of a job: membership, groups and failure. The calls are in the submodules.

mod collectives;
mod driver;
mod handle;
mod healing;
mod lane;
mod messages;
mod replicas;
mod tuning;
mod values;
mod yielding;

use std::{
    collections::HashMap,
    fmt,
    io::Write,
    sync::{Arc, Mutex},
};

use self::lane::{Lane, LaneKey, Purpose, Request, Teams};
pub use self::{handle::Handle, lane::Probe};
use crate::{
    Config, Error, Failure, FailureKind, Result, Topology, Transport,
    algorithms::{self, Collective, Planner},
    mutex::lock,
    protocol::call::{Call, digest},
    session::Session,
};

/// Longer reports are cut, so that one always fits a control message.
const REPORT_CHARS_MAX: usize = 16 << 10;

/// This instance's connection to a job, or to a [`subgroup`](Self::subgroup) of it.
///
/// All members must make the same collective calls in the same order. If they do not, or if one
/// dies, all get the same [`Error::Failed`], and every later call fails at once. A call with
/// wrong arguments fails the job too, since its peers could not finish it.
///
/// Clones are cheap and share one order of calls. The instance leaves when the last is dropped.
#[derive(Clone)]
pub struct Communicator {
    lane: Arc<Lane>,
    job: Arc<Job>,
    /// Whether this clone was lent to background work, whose calls must not wait for that same work
    /// to end.
    is_background: bool,
}

struct Job {
    session: Session,
    lanes: Mutex<HashMap<LaneKey, Arc<Lane>>>,
}

impl Job {
    fn lane(&self, key: LaneKey) -> Arc<Lane> {
        let new = |key: &LaneKey| Arc::new(Lane::new(&self.session, key.clone()));
        lock(&self.lanes).entry(key).or_insert_with_key(new).clone()
    }
}

impl Communicator {
    /// Joins the job that `config` describes, and returns once all its instances have.
    pub fn connect(config: Config) -> Result<Self> {
        Session::join(config).map(Self::of)
    }

    fn of(session: Session) -> Self {
        let everyone = (0..session.config.topology.num_instances()).collect();
        let job = Arc::new(Job {
            session,
            lanes: Mutex::default(),
        });
        Self {
            lane: job.lane(LaneKey {
                purpose: Purpose::Collectives,
                label: 0,
                members: everyone,
            }),
            job,
            is_background: false,
        }
    }

    /// The layout of the whole job, in a subgroup too.
    pub fn topology(&self) -> &Topology {
        &self.session().config.topology
    }

    /// This instance's place among the members. Roots and peers are counted the same way.
    pub fn index(&self) -> usize {
        self.lane.position
    }

    /// The number of member instances.
    pub fn size(&self) -> usize {
        self.lane.members.len()
    }

    /// What carries the members' data: `none`, `tcp`, `shm` or `shm+tcp`.
    pub fn transport_name(&self) -> &'static str {
        if self.size() == 1 || self.is_newcomer() {
            return "none";
        }
        let session = self.session();
        let mut hosts: Vec<_> = self
            .lane
            .members
            .iter()
            .map(|&m| session.peers[m].host)
            .collect();
        hosts.sort_unstable();
        hosts.dedup();
        match hosts.len() {
            _ if session.config.transport == Transport::Tcp || session.has_fallen_back() => "tcp",
            1 => "shm",
            count if count == self.size() => "tcp",
            _ => "shm+tcp",
        }
    }

    /// Whether the members run on more than one host. All of them get the same answer.
    pub fn spans_hosts(&self) -> bool {
        let peers = &self.session().peers;
        let host = |&member: &usize| peers.get(member).map(|peer| peer.host);
        let members = &self.lane.members;
        members
            .iter()
            .any(|member| host(member) != host(&members[0]))
    }

    /// A communicator over some of the members, which are numbered in the order given.
    ///
    /// Only they call this, and it sends nothing. Groups with different lists have channels of
    /// their own, and so are independent of each other's order of calls.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// let parity = communicator.index() % 2;
    /// let alike: Vec<usize> = (parity..communicator.size()).step_by(2).collect();
    /// communicator.subgroup(&alike)?.barrier()?;
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        self.check()?;
        let mut distinct = members.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let fits = distinct.len() == members.len() && distinct.last() < Some(&self.size());
        if !fits || !members.contains(&self.index()) {
            return Err(Error::Usage(format!(
                "a subgroup lists distinct instances below {}, its caller ({}) among them, \
                 unlike {members:?}",
                self.size(),
                self.index()
            )));
        }
        let instances = members.iter().map(|&member| self.lane.members[member]);
        Ok(self.on_lane(Purpose::Collectives, self.lane.label, instances.collect()))
    }

    /// A communicator over the same members with an order of calls of its own, for another
    /// thread or a library. It sends nothing, and members that give the same `name` meet in it.
    pub fn duplicate(&self, name: &str) -> Result<Self> {
        self.check()?;
        let name = name.bytes().map(usize::from);
        let label = digest([self.lane.label as usize].into_iter().chain(name));
        Ok(self.on_lane(Purpose::Collectives, label, self.lane.members.clone()))
    }

    /// Runs `work` on a background thread, so that it overlaps with computation.
    ///
    /// Started work keeps its place in the order of calls: it runs after all that was started
    /// before, and a blocking call waits for it. `work` must make its calls through the
    /// communicator that it is lent.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// let mut gradients = vec![1.0f32; 1000];
    /// let handle = communicator.start(move |communicator| {
    ///     communicator.all_reduce(&mut gradients, popdist::Reduction::Mean)?;
    ///     Ok(gradients)
    /// });
    /// // Compute here.
    /// assert_eq!(handle.wait()?[0], 1.0);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        if let Err(error) = self.check() {
            return Handle::failed(error);
        }
        let lent = Self {
            is_background: true,
            ..self.clone()
        };
        self.lane.queue.start(move || work(&lent))
    }

    /// Fails if the job has failed, or if this instance is no longer part of it. Sends nothing.
    pub fn check(&self) -> Result<()> {
        self.session().check()
    }

    /// Like [`check`](Self::check), after a round trip to the coordinator.
    ///
    /// A launcher announces a failure before it signals the survivors. So after a SIGTERM, an
    /// error here means that a peer failed, and success means that the job is being pre-empted.
    pub fn confirm(&self) -> Result<()> {
        self.session().confirm()
    }

    /// Fails the job with a fatal error, and sees to it that the user reads the first one once.
    ///
    /// Call it for any fatal error, knock-on errors included, and print nothing yourself.
    pub fn report_error(&self, message: &str) {
        self.report(FailureKind::Error, message);
    }

    /// Like [`report_error`](Self::report_error), for an error that a restart would not mend.
    pub fn report_bad_input(&self, message: &str) {
        self.report(FailureKind::BadInput, message);
    }

    fn report(&self, kind: FailureKind, message: &str) {
        let session = self.session();
        let shortened: String = message.chars().take(REPORT_CHARS_MAX).collect();
        let (first, is_announced) = session.fail(Failure::new(kind, session.seat(), shortened));
        let is_report = matches!(first.kind, FailureKind::Error | FailureKind::BadInput);
        if !(is_announced && (session.config.launched || is_report)) {
            let line = format!("error: {message}\n");
            std::io::stderr().write_all(line.as_bytes()).ok();
        }
    }

    fn session(&self) -> &Session {
        &self.job.session
    }

    fn on_lane(&self, purpose: Purpose, label: u64, members: Vec<usize>) -> Self {
        let lane = self.job.lane(LaneKey {
            purpose,
            label,
            members,
        });
        Self {
            is_background: self.is_background && Arc::ptr_eq(&lane, &self.lane),
            job: self.job.clone(),
            lane,
        }
    }

    /// Refuses a call unless its arguments are `valid`.
    fn require(&self, valid: bool, problem: impl FnOnce() -> String) -> Result<()> {
        match valid {
            true => Ok(()),
            false => Err(self.session().give_up(Error::Usage(problem()))),
        }
    }

    fn require_member(&self, role: &str, member: usize) -> Result<()> {
        self.require(member < self.size(), || {
            format!(
                "{role} {member} is not one of the {} instances",
                self.size()
            )
        })
    }

    /// Waits until it is this call's turn.
    fn take_turn(&self) -> Result<()> {
        let session = self.session();
        session.check()?;
        if session.is_newcomer {
            return Err(healing::not_admitted(session));
        }
        if !self.is_background {
            let idle = self.lane.queue.wait_until_idle(&session.status);
            idle.map_err(|error| session.give_up(error))?;
        }
        Ok(())
    }

    fn run(
        &self,
        request: Request,
        make_plan: impl FnOnce(&mut Planner, Teams) -> Result<()>,
    ) -> Result<()> {
        self.take_turn()?;
        self.lane.run(self.session(), request, make_plan)
    }

    /// Runs a collective of all members, one buffer each.
    fn collective(
        &self,
        call: Call,
        collective: Collective,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        let request = Request {
            call,
            input,
            output,
            only: None,
        };
        self.run(request, |planner, teams| {
            algorithms::plan(planner, teams.whole, call.data_type.size(), collective)
        })
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Communicator")
            .field("index", &self.index())
            .field("instances", &self.lane.members)
            .finish_non_exhaustive()
    }
}
