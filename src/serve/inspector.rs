//! Has a policy's paths looked at by another process, and remembers one that still waits for a mount.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, anyhow};
use iofair_disk::Cause;
use iofair_engine::Bell;

use crate::inspect::{Findings, Question};
use crate::process::{self, OWN_PROGRAM, Process};

/// It gives up on volumes much sooner by itself. This is for the rest of what it reads.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Inspector {
    waiting: Option<Process>,
    /// Rings when the mounts that were silent have answered.
    pub late_answer: Bell,
}

impl Inspector {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { waiting: None, late_answer: Bell::new()? })
    }

    pub fn waiting_pid(&self) -> Option<i32> {
        self.waiting.as_ref().map(|process| process.pid)
    }

    pub fn ask(&mut self, question: &Question) -> anyhow::Result<Findings> {
        if question.images.is_empty() && question.policy.is_none() {
            return Ok(Findings { plans: Vec::new(), rules: Ok(None) });
        }
        let process = Process::start(OWN_PROGRAM, &["inspect"])
            .context("cannot start a process to look at the policy's paths")?;
        let link = &process.link;
        let answer = link
            .set_patience(Some(PATIENCE))
            .and_then(|()| link.send(question))
            .and_then(|()| link.receive());
        let is_silent = |it: &Findings| {
            it.plans.iter().any(|plan| plan.as_ref().is_err_and(|it| it.cause == Cause::Silent))
        };
        if answer.as_ref().is_ok_and(is_silent) {
            let bell = self.late_answer.clone();
            link.set_patience(None)?;
            process.listen(move |answered: Option<()>| answered.iter().for_each(|()| bell.ring()))?;
            // This ends an earlier one, as soon as its own mounts allow.
            self.waiting = Some(process);
        } else {
            process::reap_later(process.pid);
        }
        answer.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                anyhow!("a path in the policy has not answered in {} s; check its disks", PATIENCE.as_secs())
            }
            _ => anyhow!("cannot look at the policy's paths: {error}"),
        })
    }
}
