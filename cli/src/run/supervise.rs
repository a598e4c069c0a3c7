//! Runs the ranks' processes to their end.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use crossdock_core::{Rank, Ranks};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::children;
use super::local::LocalGroup;

/// How long the other ranks get to report after one has failed.
const GRACE: Duration = Duration::from_secs(10);
/// Between SIGTERM and SIGKILL.
const LAST_WORDS: Duration = Duration::from_secs(1);

type Variables = Vec<(&'static str, OsString)>;

pub struct RankSetup {
    pub rank: Rank,
    pub variables: Variables,
}

pub struct Job {
    pub command: Vec<OsString>,
    pub size: u32,
    pub ranks_per_pod: u32,
    pub ranks: Vec<RankSetup>,
    pub shared: Variables,
    pub restarts_left: u32,
}

/// Taken before anything is started, so that no signal can skip the cleaning up.
pub struct Signals {
    child: unix::Signal,
    interrupt: unix::Signal,
    terminate: unix::Signal,
}

impl Signals {
    pub fn new() -> Result<Self> {
        children::adopt_orphans();
        Ok(Self {
            child: signal(SignalKind::child())?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }
}

struct Supervisor {
    job: Job,
    /// Each process's place in `job.ranks`, and how often that rank has been restarted.
    running: HashMap<Pid, (usize, u32)>,
    /// The exit code, once the job is known to have failed.
    failure: Option<u8>,
    deadline: Option<Instant>,
}

impl Supervisor {
    fn start(&mut self, index: usize, restarts: u32) -> Result<()> {
        let (job, RankSetup { rank, variables }) = (&self.job, &self.job.ranks[index]);
        let mut command = children::command(&job.command)?;
        let numbers = [
            ("RANK", rank.0),
            ("LOCAL_RANK", rank.0 % job.ranks_per_pod),
            ("WORLD_SIZE", job.size),
            ("LOCAL_WORLD_SIZE", job.ranks_per_pod),
        ];
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .envs(job.shared.iter().chain(variables).cloned());
        match restarts {
            0 => command.env_remove("CROSSDOCK_RESTART_COUNT"),
            count => command.env("CROSSDOCK_RESTART_COUNT", count.to_string()),
        };
        if index > 0 {
            command.stdin(Stdio::null());
        }
        children::tie(&mut command);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", job.command[0]))?;
        self.running.insert(Pid::from_child(&child), (index, restarts));
        Ok(())
    }

    fn ended(&mut self, index: usize, restarts: u32, status: ExitStatus) -> Result<()> {
        if status.success() {
            return Ok(());
        }
        let rank = self.job.ranks[index].rank;
        if self.failure.is_none() && self.job.restarts_left > 0 {
            crate::complain(format_args!("rank {rank} failed ({status}); starting it again"));
            self.job.restarts_left -= 1;
            return self.start(index, restarts + 1);
        }
        crate::complain(format_args!("rank {rank} failed ({status})"));
        self.fail(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        Ok(())
    }

    fn fail(&mut self, code: i32) {
        self.failure.get_or_insert(code as u8);
        self.deadline.get_or_insert(Instant::now() + GRACE);
    }

    fn signal_all(&self, signal: Signal) {
        // Not yet reaped, so each id is still ours.
        self.running.keys().for_each(|&pid| _ = kill_process(pid, signal));
    }

    async fn wait(&mut self, mut group: Option<&mut LocalGroup>, mut signals: Signals) -> Result<u8> {
        (0..self.job.ranks.len()).try_for_each(|index| self.start(index, 0))?;
        let mut terminated = false;
        while !self.running.is_empty() {
            tokio::select! {
                biased;
                _ = signals.interrupt.recv() => {
                    if self.failure == Some(130) {
                        break;
                    }
                    // A terminal has sent Ctrl-C to the ranks already.
                    let terminal = std::fs::File::open("/dev/tty").ok().and_then(|tty| rustix::termios::tcgetpgrp(tty).ok());
                    if terminal != Some(rustix::process::getpgrp()) {
                        self.signal_all(Signal::INT);
                    }
                    self.fail(130);
                }
                _ = signals.terminate.recv() => {
                    self.signal_all(Signal::TERM);
                    self.fail(143);
                }
                _ = signals.child.recv() => while let Some((pid, status)) = children::reap() {
                    match (self.running.remove(&pid), &mut group) {
                        (Some((index, restarts)), _) => self.ended(index, restarts, status)?,
                        (None, Some(group)) => group.revive(pid)?,
                        (None, None) => {}
                    }
                },
                () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                    if std::mem::replace(&mut terminated, true) {
                        break;
                    }
                    let mut left: Vec<Rank> = self.running.values().map(|(index, _)| self.job.ranks[*index].rank).collect();
                    left.sort_unstable();
                    crate::complain(format_args!("ending {}, still running after {GRACE:?}", Ranks(&left)));
                    self.signal_all(Signal::TERM);
                    self.deadline = Some(Instant::now() + LAST_WORDS);
                }
            }
        }
        Ok(self.failure.unwrap_or(0))
    }
}

/// Returns the exit code: that of the first rank to fail for good.
pub async fn run(job: Job, group: Option<&mut LocalGroup>, signals: Signals) -> Result<u8> {
    let outcome =
        Supervisor { job, running: HashMap::new(), failure: None, deadline: None }.wait(group, signals).await;
    children::end_all();
    outcome
}
