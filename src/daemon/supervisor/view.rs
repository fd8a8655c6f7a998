//! What the supervisor's main thread needs of the daemon, also while another thread is changing that.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use iofair::policy::{Mode, Running};
use iofair::status::Status;

use super::agent::Agent;
use super::file_requests;
use super::holder_record::HolderRecord;
use super::sockets::Sockets;
use super::vm_sockets::VmSockets;
use super::workers::Workers;

#[derive(Clone)]
pub struct View {
    pub policy: Running,
    pub sockets: Sockets,
    pub vm_sockets: Arc<VmSockets>,
    pub workers: Arc<Workers>,
    pub agent: Arc<Agent>,
    pub holders: Arc<HolderRecord>,
    /// Since the machine started.
    pub started_at: Duration,
}

impl View {
    pub fn status(&self) -> Status {
        let mut status = Status {
            uptime_seconds: iofair_engine::since_boot().saturating_sub(self.started_at).as_secs_f64(),
            listen: self.sockets.addresses(),
            metrics: self.sockets.metrics_addresses(),
            ..self.workers.status(&self.policy)
        };
        self.agent.add_to(&mut status);
        status
    }

    pub fn summary(&self) -> String {
        let state = self.workers.lock();
        let has_failed = |name: &&String| {
            state.volumes.get(*name).is_some_and(|it| it.failure(name, &state.all).is_some())
        };
        let failed = self.policy.volumes.iter().map(|it| &it.image.name).filter(has_failed).count();
        let volumes = match (self.policy.volumes.len(), failed) {
            (1, 0) => "1 volume".to_owned(),
            (count, 0) => format!("{count} volumes"),
            (count, _) => format!("{} of {count} volumes", count.saturating_sub(failed)),
        };
        let addresses = self.sockets.addresses();
        let addresses = if addresses.is_empty() { "no NBD socket".to_owned() } else { addresses.join(", ") };
        let control = self.sockets.control.path().display();
        let metrics = self.sockets.metrics_addresses().into_iter().map(|at| format!("; http://{at}/metrics"));
        let watched =
            self.policy.groups.keys().filter(|name| self.policy.mode_of(name) == Mode::Watch).count();
        let watched =
            (watched > 0).then(|| format!("; {watched} of {} groups only watched", self.policy.groups.len()));
        format!(
            "serving {volumes} on {addresses}; control socket {control}{}",
            metrics.chain(watched).collect::<String>()
        )
    }

    /// Ends the other processes. The sockets go afterwards, so that their absence means that all is flushed
    /// and unlocked.
    pub fn stop(&self) -> anyhow::Result<()> {
        log::info!("stopping");
        self.holders.stop();
        let flushed = std::thread::scope(|scope| {
            scope.spawn(|| self.agent.stop());
            self.workers.stop()
        });
        iofair_engine::remove_orphaned_devices();
        file_requests::remove(self.vm_sockets.files().chain(self.sockets.files()));
        flushed.map_err(anyhow::Error::msg).context("cannot stop cleanly")
    }
}
