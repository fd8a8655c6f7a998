//! What is valid in a policy but probably not meant.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use iofair_disk::Format;

use super::rules::floor_above_cap;
use super::{Address, Group, GroupKey, Line, Policy, Volume, lineage, show_rate};

/// How long the kernel's NBD client and most guests wait for a request.
const CLIENT_TIMEOUT_SECONDS: u64 = 30;
/// What one busy client keeps queued: QEMU's 16 large requests, or the kernel client's 128 small ones.
const QUEUED_BYTES: u64 = 16 << 20;
const QUEUED_REQUESTS: u64 = 128;

impl Policy {
    /// Each starts with `FILE:LINE`.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings_by_line().into_iter().map(|(line, text)| self.at(line, text)).collect()
    }

    /// The warnings that `earlier` did not have, with no place in the file.
    pub fn warnings_since(&self, earlier: &Self) -> Vec<String> {
        let texts = |policy: &Self| policy.warnings_by_line().into_iter().map(|(_, text)| text);
        let known = LazyCell::new(|| texts(earlier).collect::<BTreeSet<_>>());
        texts(self).filter(|new| !known.contains(new)).collect()
    }

    fn warnings_by_line(&self) -> Vec<(Line, String)> {
        let serving: BTreeSet<&str> = self.exports().flat_map(|(_, group)| lineage(group)).collect();
        let governors = self.groups.iter().filter(|(_, group)| group.cgroups.is_some());
        let governing: BTreeSet<&str> = governors.flat_map(|(name, _)| lineage(name)).collect();
        let parents: BTreeSet<&str> = self.groups.keys().filter_map(|name| lineage(name).nth(1)).collect();
        let in_quotes =
            |(line, what): &(Line, String)| (line.clone(), format!("the text in quotes has {what}"));
        let mut warnings: Vec<_> = self.invisible.iter().map(in_quotes).collect();
        for (name, group) in &self.groups {
            let name = name.as_str();
            let mut warn = |line, text| warnings.push((line, format!("group {name:?}: {text}")));
            if serving.contains(name) {
                slow_caps(group).for_each(|(key, text)| warn(group.lines.of(key.name()), text));
            } else if !governing.contains(name) && !parents.contains(name) && group.match_keys.is_none() {
                warn(
                    group.lines.table.clone(),
                    format!("it has no members; put group = {name:?} in a volume"),
                );
            }
            for (ancestor, above) in lineage(name).skip(1).filter_map(|name| self.groups.get_key_value(name))
            {
                if let Some((key, reason)) = floor_above_cap(&group.settings.min, &above.settings) {
                    warn(
                        group.lines.of(key.name()),
                        format!("the cap of {ancestor:?} comes first: {reason}"),
                    );
                }
            }
        }
        // `iofair volume add` may yet bring the volumes that need a key.
        let is_complete = self.include.is_none();
        let has_qcow2 = self.volumes.iter().any(|volume| volume.image.format == Some(Format::Qcow2));
        for (key, is_unused, why) in [
            ("cache-size", is_complete && !self.uses_cache(), r#"no volume has cache = "writeback""#),
            ("backing-folders", is_complete && !has_qcow2, r#"no volume has format = "qcow2""#),
            ("container-sockets", !self.names_cgroups(), "no group names containers"),
        ] {
            if is_unused && self.lines.has(key) {
                warnings.push((self.lines.of(key), format!("{key} is unused, as {why}")));
            }
        }
        if let Some(folder) = self.include.as_ref().filter(|_| self.lacks_include) {
            let text = format!(
                "the folder {folder:?} does not exist; correct include, or `iofair volume add` makes it"
            );
            warnings.push((self.lines.of("include"), text));
        }
        if self.groups.is_empty() && is_complete {
            warnings
                .push((Line::FIRST, "the policy is empty; add a [volume.NAME] table with a path".to_owned()));
        }
        warnings.extend(self.dead_ends());
        warnings
    }

    /// Volumes that nobody can reach, and keys about clients that cannot come.
    fn dead_ends(&self) -> Vec<(Line, String)> {
        let is_path = |address: &Address| matches!(address, Address::Unix(_));
        let addresses = self.addresses();
        let (has_unix, has_tcp) = (addresses.iter().any(is_path), !addresses.iter().all(is_path));
        let mut warnings = Vec::new();
        if let Some((_, lines)) = self.tls.as_ref().filter(|_| !has_tcp) {
            warnings.push((
                lines.table.clone(),
                "no client has to use TLS, as listen has no HOST:PORT".to_owned(),
            ));
        }
        let is_exclusive = |volume: &Volume| volume.exclusive && !volume.image.read_only;
        if self.volumes.iter().any(is_exclusive) && !addresses.iter().all(Address::is_local) {
            let text = "to an exclusive volume, all clients with one remote address and certificate count as one process";
            warnings.push((self.lines.of("listen"), text.to_owned()));
        }
        if self.socket_group.is_some()
            && !has_unix
            && self.volumes.iter().all(|volume| volume.vhost_user.is_none())
        {
            let text = "socket-group is unused, as no volume has a Unix socket; add a path to listen";
            warnings.push((self.lines.of("socket-group"), text.to_owned()));
        }
        for Volume { image, vhost_user, ublk, lines, exclusive, .. } in &self.volumes {
            let mut warn = |line, text| warnings.push((line, format!("volume {:?}: {text}", image.name)));
            if *exclusive && image.read_only {
                warn(lines.of("exclusive"), "exclusive is unused, as nobody writes to a read-only volume");
            }
            if addresses.is_empty() && vhost_user.is_none() && !ublk {
                warn(lines.table.clone(), "no client can reach it, as listen is empty");
            } else if lines.has("allow-users") && !has_unix && vhost_user.is_none() {
                warn(
                    lines.of("allow-users"),
                    "allow-users admits nobody, as it has no Unix socket; add a path to listen",
                );
            }
        }
        warnings
    }
}

fn slow_caps(group: &Group) -> impl Iterator<Item = (GroupKey, String)> {
    [GroupKey::Max, GroupKey::ReadMax, GroupKey::WriteMax].into_iter().filter_map(|key| {
        let rate = key.rate(&group.settings)?;
        let for_bytes = rate.bytes_per_second.map(|bytes| (QUEUED_BYTES.div_ceil(bytes.get()), "16 MiB"));
        let for_requests = rate.iops.map(|iops| (QUEUED_REQUESTS.div_ceil(iops.get()), "128 requests"));
        let (seconds, queue) = for_bytes.max(for_requests).filter(|(wait, _)| *wait > CLIENT_TIMEOUT_SECONDS)?;
        let text = format!(
            "at {} {}, a queue of {queue} takes {seconds} s, past the {CLIENT_TIMEOUT_SECONDS} s timeout of most \
             clients; raise the cap or the client's timeout",
            key.name(),
            show_rate(rate).join(" and "),
        );
        Some((key, text))
    })
}
