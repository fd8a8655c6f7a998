//! Has a policy's paths looked at by another process.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::late::{LateAnswers, Subject};
use crate::daemon::inspect::{Findings, Question};
use crate::daemon::process::{self, OWN_PROGRAM, Process};

/// It gives up on a mount much sooner by itself. This is for the rest of what it reads.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn ask(question: &Question, subject: Subject, late: &mut LateAnswers) -> anyhow::Result<Findings> {
    if question.images.is_empty() && question.cgroups.is_none() {
        late.forget(subject);
        return Ok(Findings { plans: Vec::new(), rules: Ok(None), signature: None, is_waiting: false });
    }
    let process = Process::start(OWN_PROGRAM, &["inspect"])
        .context("cannot start a process to look at the policy's paths")?;
    process::reap_later(process.pid);
    let findings: Findings = process.ask(question, PATIENCE).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => {
            anyhow!("a path in the policy has not answered in {} s; check its disks", PATIENCE.as_secs())
        }
        _ => anyhow!("cannot look at the policy's paths: {error}"),
    })?;
    match findings.is_waiting {
        true => late.expect(subject, process)?,
        false => late.forget(subject),
    }
    Ok(findings)
}
