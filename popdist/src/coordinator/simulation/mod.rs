//! Drives the coordinator's state machine with seeded faults, with hosts that come and go, and with
//! messages that come late.
//!
//! `POPDIST_HEALING_SEEDS=0..100000 cargo test -p popdist --lib coordinator::simulation` runs more
//! seeds than the default.

mod process;

use std::{collections::HashSet, time::Duration};

use self::process::{Activity, Calls, Process, REPLICAS, STEPS, Surroundings, Weights};
use super::{
    Event, Loss, Policy,
    state::{Output, State},
    tests::join,
};
use crate::{
    Config, Failure, FailureKind, Topology,
    protocol::message::{ToCoordinator, ToInstance},
    random::Random,
};

/// A start that takes this many turns has hung.
const TURNS_MAX: usize = 200_000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// What the launcher and the kernel have yet to do.
#[derive(Debug)]
enum Chore {
    Close(usize),
    ReportExit(usize),
    Replace(usize),
    EndPause,
}

#[derive(Debug, PartialEq)]
enum Ending {
    Finished,
    Failed,
}

/// One start of a job.
struct Start<'a> {
    state: State,
    seats: Vec<Option<Process>>,
    /// Whether the coordinator listens to each seat's process.
    is_connected: Vec<bool>,
    calls: Calls,
    chores: Vec<Chore>,
    /// The generation that each seat's last process had reached when it died.
    deaths: Vec<Option<u32>>,
    /// The seats that the coordinator has given up, until a newcomer takes them.
    named: HashSet<usize>,
    /// The seats that were released, until they are vacant.
    leaving: HashSet<usize>,
    job: &'a mut Job,
}

/// What lasts from one start to the next.
struct Job {
    random: Random,
    instances: usize,
    policy: Policy,
    disk: Weights,
    faults_left: usize,
    faults: u32,
    /// What each victim was doing, and whether it was the leader.
    struck: Vec<(Activity, bool)>,
    admissions: usize,
    moves_left: usize,
    arrivals: usize,
    departures: usize,
    uneven_generations: usize,
}

impl<'a> Start<'a> {
    fn new(job: &'a mut Job) -> Self {
        let count = job.instances;
        let mut config = Config::new(Topology::new(count, REPLICAS, 0).unwrap());
        (config.timeout, config.collective_timeout) = (TIMEOUT, Duration::MAX);
        let mut state = State::new(&config, [0; 32]);
        state.allow(job.policy);
        Self {
            state,
            seats: (0..REPLICAS)
                .map(|seat| (seat < count).then(|| Process::new(seat)))
                .collect(),
            is_connected: vec![false; REPLICAS],
            calls: Calls::new(),
            chores: Vec::new(),
            deaths: vec![None; REPLICAS],
            named: (count..REPLICAS).collect(),
            leaving: HashSet::new(),
            job,
        }
    }

    fn run(mut self) -> Ending {
        for _ in 0..TURNS_MAX {
            let seat = self.job.random.below(self.seats.len());
            match self.job.random.below(400) {
                0 => self.strike(seat),
                1..5 => self.pass_time(),
                5..25 => self.do_chore(),
                25 => self.move_host(seat),
                turn => self.advance(seat, turn),
            }
            if let Some(ending) = self.deliver() {
                return ending;
            }
        }
        let activities: Vec<_> = self.living().map(|process| process.activity).collect();
        panic!("the job hangs: {activities:?}");
    }

    fn advance(&mut self, seat: usize, turn: usize) {
        let Some(process) = self.seats[seat].as_mut().filter(|it| !it.is_stopped) else {
            return;
        };
        match turn % 3 {
            _ if process.activity == Activity::Importing => {
                if turn.is_multiple_of(8) {
                    let mut join = join(seat);
                    (join.settings.instances, join.settings.replicas) =
                        (self.job.instances, REPLICAS);
                    process.activity = Activity::Joining;
                    self.is_connected[seat] = self.state.join(join).is_ok();
                }
            }
            0 => process.hear(self.job.disk),
            1 => {
                let message = process.outbox.pop_front();
                if let Some(message) = message.filter(|_| self.is_connected[seat]) {
                    self.state.message(seat, message);
                }
            }
            _ => process.work(Surroundings {
                calls: &mut self.calls,
                disk: &mut self.job.disk,
                random: &mut self.job.random,
                is_dead: &|generation, seat| self.deaths[seat] >= Some(generation),
            }),
        }
    }

    /// Has a host arrive in an empty seat, or leave a taken one, or pauses the job for a while.
    fn move_host(&mut self, seat: usize) {
        if self.job.moves_left == 0 || !self.state.is_healing() {
            return;
        }
        self.job.moves_left -= 1;
        if self.job.random.below(5) == 0 {
            self.state.pause(true);
            self.chores.push(Chore::EndPause);
        } else if !self.named.contains(&seat) {
            self.leaving.insert(seat);
            self.state.release(seat);
        } else if self.state.invite(seat) {
            self.job.arrivals += 1;
            self.start_newcomer(seat);
        }
    }

    fn start_newcomer(&mut self, seat: usize) {
        self.named.remove(&seat);
        self.seats[seat] = Some(Process::new(seat));
    }

    /// Kills or stops one process, or two, or all.
    fn strike(&mut self, seat: usize) {
        let Some(left) = self.job.faults_left.checked_sub(1) else {
            return;
        };
        self.job.faults_left = left;
        let count = self.job.random.pick(&[1, 1, 1, 1, 2, self.seats.len()]);
        let instances = self.seats.len();
        for victim in (seat..seat + count).map(|victim| victim % instances) {
            let Some(process) = &mut self.seats[victim] else {
                continue;
            };
            self.job.faults += 1;
            let moment = (process.activity, process.is_leader());
            self.job.struck.push(moment);
            // The agent reports a stopped process that has no connection, as it does a dead one.
            match self.is_connected[victim] && self.job.random.below(3) == 0 {
                true => process.is_stopped = true,
                false => {
                    self.kill(victim);
                    let news = [Chore::Close(victim), Chore::ReportExit(victim)];
                    self.chores.extend(news);
                }
            }
        }
    }

    fn kill(&mut self, seat: usize) {
        if let Some(process) = self.seats[seat].take() {
            self.deaths[seat] = self.deaths[seat].max(process.generation());
        }
    }

    fn pass_time(&mut self) {
        for process in self.seats.iter().flatten() {
            if self.is_connected[process.seat] && !process.is_stopped {
                // The later the seat, the slower it is.
                let millis = (1 + process.seat) * process.share().unwrap_or(0);
                let work = ToCoordinator::Worked(Duration::from_millis(millis as u64), 1);
                self.state.message(process.seat, work);
            }
        }
        self.state.tick(TIMEOUT / 2);
    }

    fn do_chore(&mut self) {
        if self.chores.is_empty() {
            return;
        }
        let chosen = self.job.random.below(self.chores.len());
        match self.chores.swap_remove(chosen) {
            Chore::Close(seat) if std::mem::take(&mut self.is_connected[seat]) => {
                self.state.closed(seat);
            }
            Chore::ReportExit(seat) => {
                let failure = Failure::new(FailureKind::Died, seat, "it was killed");
                if !self.state.heal(failure.clone()) {
                    self.state.fail(failure);
                }
            }
            Chore::Replace(seat) if self.state.expect(seat) => self.start_newcomer(seat),
            Chore::EndPause => self.state.pause(false),
            _ => {}
        }
    }

    fn deliver(&mut self) -> Option<Ending> {
        let (mut ending, mut is_let_out) = (None, false);
        for output in self.state.take_outputs() {
            match output {
                Output::To(_, ToInstance::Pong(_)) => {}
                Output::To(seat, message) => {
                    is_let_out |= message == ToInstance::Finished;
                    self.send(seat, &message);
                }
                Output::All(message) => (0..self.seats.len()).for_each(|s| self.send(s, &message)),
                Output::HangUp(seat) => self.is_connected[seat] = false,
                Output::Event(Event::Lost(loss)) => self.on_loss(&loss),
                Output::Event(Event::Regrouped {
                    admitted, shares, ..
                }) => {
                    let fewest = REPLICAS / shares.len();
                    self.job.uneven_generations +=
                        usize::from(shares.iter().any(|it| it.1 > fewest + 1));
                    self.job.admissions += admitted.len();
                }
                Output::Event(Event::Left { instance }) => {
                    assert!(self.leaving.contains(&instance), "it was not asked to go");
                    self.job.departures += 1;
                    self.vacate(instance);
                }
                // Healing also ends when all have vanished, and their exits then fail the job.
                Output::Event(Event::HealingEnded) if is_let_out => ending = Some(self.on_finish()),
                Output::Event(Event::Failed(_)) => ending = Some(Ending::Failed),
                Output::Event(_) => {}
            }
        }
        ending
    }

    fn send(&mut self, seat: usize, message: &ToInstance) {
        if let Some(process) = self.seats[seat]
            .as_mut()
            .filter(|_| self.is_connected[seat])
        {
            process.inbox.push_back(message.clone());
        }
    }

    fn on_loss(&mut self, loss: &Loss) {
        let seat = loss.failure.instance;
        let is_healthy = self.seats[seat].as_ref().is_some_and(|it| !it.is_stopped);
        assert!(!is_healthy, "a survivor keeps its process: {loss:?}");
        assert!(loss.restarts <= self.job.policy.max_restarts.min(self.job.faults));
        assert!(loss.is_free || !self.leaving.contains(&seat));
        assert!(!loss.is_free || loss.restarts == self.job.policy.restarts);
        self.vacate(seat);
        let shrink_to = self.job.policy.shrink_to;
        assert!(!loss.was_member || REPLICAS - self.named.len() >= shrink_to.unwrap_or(1));
        assert!(!(loss.is_replaced && shrink_to.is_some()));
        self.job.policy.restarts = loss.restarts;
        self.chores
            .extend(loss.is_replaced.then_some(Chore::Replace(seat)));
    }

    fn vacate(&mut self, seat: usize) {
        assert!(self.named.insert(seat), "instance {seat} is named once");
        self.leaving.remove(&seat);
        self.kill(seat);
        self.chores.retain(
            |chore| !matches!(chore, Chore::Close(it) | Chore::ReportExit(it) if *it == seat),
        );
    }

    fn on_finish(&self) -> Ending {
        let step = |weights: Weights, _| weights.updated((0..REPLICAS).map(|r| weights.row(r)));
        let quiet = (0..STEPS).fold(Weights::default(), step);
        assert_eq!(self.job.disk, quiet);
        for process in self.living() {
            let is_let_out = process.inbox.contains(&ToInstance::Finished);
            assert_eq!(process.weights, is_let_out.then_some(quiet));
        }
        Ending::Finished
    }

    fn living(&self) -> impl Iterator<Item = &Process> {
        self.seats.iter().flatten()
    }
}

/// Runs a job to its end, and returns it with the number of its starts.
fn simulate(seed: u64) -> (Job, u32) {
    let mut random = Random(seed);
    let instances = 1 + random.below(6);
    let mut job = Job {
        instances,
        policy: Policy {
            restarts: 0,
            max_restarts: random.pick(&[1, 3, 100, 100]),
            shrink_to: random.pick(&[None, None, Some(1), Some(instances.max(2) - 1)]),
            balances: random.below(2) == 0,
        },
        disk: Weights::default(),
        faults_left: random.below(7),
        faults: 0,
        struck: Vec::new(),
        admissions: 0,
        moves_left: random.pick(&[0, 2, 8]),
        arrivals: 0,
        departures: 0,
        uneven_generations: 0,
        random,
    };
    for starts in 1.. {
        let faults_before = job.faults;
        if Start::new(&mut job).run() == Ending::Finished {
            return (job, starts);
        }
        assert!(job.faults > faults_before, "it failed for no reason");
    }
    unreachable!()
}

#[test]
fn every_job_ends_with_the_weights_of_a_quiet_run() {
    let seeds = std::env::var("POPDIST_HEALING_SEEDS").unwrap_or("0..2000".into());
    let (first, end) = seeds.split_once("..").expect("a range such as 0..2000");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let (mut struck, mut admissions, mut healed) = (Vec::new(), 0, 0);
    let (mut arrivals, mut departures, mut uneven) = (0, 0, 0);
    for seed in seeds.clone() {
        let outcome = std::panic::catch_unwind(|| simulate(seed));
        let (job, starts) = outcome.unwrap_or_else(|_| panic!("seed {seed} failed"));
        healed += usize::from(starts == 1 && job.faults > 0);
        admissions += job.admissions;
        (arrivals, departures) = (arrivals + job.arrivals, departures + job.departures);
        uneven += job.uneven_generations;
        struck.extend(job.struck);
    }
    let count = seeds.count();
    println!("{count} jobs, {healed} healed with no restart, {admissions} admissions");
    println!("{arrivals} arrivals, {departures} departures, {uneven} uneven generations");
    if count >= 1000 {
        assert!(arrivals.min(departures).min(uneven) > count / 20);
        assert!(healed > count / 10 && admissions > count / 20);
        for moment in [
            Activity::Rejoining,
            Activity::HandingOver,
            Activity::Summing,
            Activity::Saving,
            Activity::Finishing,
        ] {
            assert!(struck.contains(&(moment, true)) && struck.contains(&(moment, false)));
        }
    }
}
