//! The status in Prometheus's text format. A figure that is not known has no sample.

use std::fmt::Write;

use iofair::policy::Mode;
use iofair::status::{Disk, Group, GroupOnDisk, Learned, Rate, Settings, Status, Volume};

/// Something that figures are given for, with its labels written out.
type Labelled<'a, T> = Vec<(String, &'a T)>;

pub fn render(status: &Status) -> String {
    let mut page = Page::default();
    let version = vec![(label("version", env!("CARGO_PKG_VERSION")), &())];
    page.family("build_info", "Always 1, with the daemon's version.", &version, |()| Some(1.0));
    page.disks(status.disks.iter().map(|(name, disk)| (label("disk", name), disk)).collect());
    let labels = |name, group: &Group| {
        label("group", name)
            + &group.name.iter().map(|name| format!(",{}", label("name", name))).collect::<String>()
    };
    let groups = || status.groups.iter().map(|(name, group)| (labels(name, group), group));
    page.states(&groups().collect());
    let sources = status.name_sources.iter().map(|(name, source)| (label("source", name), source)).collect();
    page.family("name_source_up", "1 while a runtime or API server gives names.", &sources, |s| {
        Some(s.failure.is_none().into())
    });
    page.settings(groups().map(|(labels, group)| (labels, &group.settings)).collect());
    let on_disks = groups().flat_map(|(labels, group)| {
        group.disks.iter().map(move |(disk, here)| (format!("{labels},{}", label("disk", disk)), here))
    });
    let on_disks = on_disks.collect();
    page.traffic(&on_disks);
    page.treatment(&on_disks);
    let volumes = status.volumes.iter().map(|(name, volume)| {
        let labels = [label("volume", name), label("group", &volume.group), label("disk", &volume.disk)];
        (labels.join(","), volume)
    });
    page.volumes(volumes.collect());
    page.text
}

/// The format escapes only these three. Other control characters are spelt out, for a terminal's sake.
fn label(name: &str, value: &str) -> String {
    let mut text = format!("{name}=\"");
    for c in value.chars() {
        match c {
            '\\' | '"' => text.extend(['\\', c]),
            '\n' => text.push_str("\\n"),
            // No name has a slash next to another, so two names never become the same label.
            _ if c.is_control() => text.extend(format!("//x{:02x}", u32::from(c)).chars()),
            _ => text.push(c),
        }
    }
    text + "\""
}

fn count(number: u64) -> Option<f64> {
    Some(number as f64)
}

#[derive(Default)]
struct Page {
    text: String,
}

impl Page {
    fn disks(&mut self, disks: Labelled<Disk>) {
        self.family("disk_busy_ratio", "The part of the disk's capacity in use.", &disks, |d| Some(d.busy));
        self.family("disk_in_flight_requests", "Requests on the disk now.", &disks, |d| {
            Some(d.in_flight as f64)
        });
        self.family("disk_taking_turns", "1 while groups have the disk in turns.", &disks, |d| {
            Some(d.taking_turns.into())
        });
        self.family("disk_hung", "1 while the disk does not answer.", &disks, |d| Some(d.hung.into()));
        self.family("disk_errors_total", "Requests that the disk failed.", &disks, |d| {
            count(d.traffic.errors)
        });
        let mut learned = |name, help, figure: fn(&Learned) -> Option<f64>| {
            self.split(name, help, &disks, "op", |d| {
                [("read", figure(&d.learned_read)), ("write", figure(&d.learned_write))]
            });
        };
        learned("disk_learned_bytes_per_second", "Its speed with large requests.", |l| l.bytes_per_second);
        learned("disk_learned_iops", "Its speed with many small requests.", |l| l.iops);
        learned("disk_learned_latency_seconds", "Its latency when otherwise idle.", |l| l.latency_seconds);
    }

    fn states(&mut self, groups: &Labelled<Group>) {
        let owned = groups
            .iter()
            .filter_map(|(labels, g)| Some((format!("{labels},{}", label("kind", g.kind?.name())), &())));
        let help = "Always 1, with the kind of its cgroup's owner.";
        self.family("group_owner_info", help, &owned.collect(), |()| Some(1.0));
        self.family("group_watched", "1 if its settings are not enforced.", groups, |g| {
            g.mode.map(|mode| (mode == Mode::Watch).into())
        });
        self.family(
            "group_ignored_labels",
            "Its own labels or annotations that are turned down.",
            groups,
            |g| (!g.faults.is_empty()).then_some(g.faults.len() as f64),
        );
    }

    fn settings(&mut self, groups: Labelled<Settings>) {
        self.family("group_weight", "The group's weight.", &groups, |s| Some(s.weight.into()));
        self.family("group_latency_target_seconds", "Its latency target.", &groups, |s| {
            s.latency_target_seconds
        });
        let mut rates = |key: &str, help, rates: fn(&Settings) -> [Rate; 3]| {
            for unit in ["bytes_per_second", "iops"] {
                self.split(&format!("group_{key}_{unit}"), help, &groups, "op", |settings| {
                    let part = |rate: Rate| if unit == "iops" { rate.iops } else { rate.bytes_per_second };
                    let [all, read, write] = rates(settings).map(|rate| count(part(rate)?.get()));
                    [("all", all), ("read", read), ("write", write)]
                });
            }
        };
        rates("max", "Its cap on each disk.", |s| [s.max, s.read_max, s.write_max]);
        rates("min", "Its floor on each disk.", |s| [s.min, s.read_min, s.write_min]);
    }

    fn traffic(&mut self, groups: &Labelled<GroupOnDisk>) {
        self.split("group_bytes_total", "Bytes moved, children included.", groups, "op", |g| {
            [("read", count(g.traffic.read_bytes)), ("write", count(g.traffic.write_bytes))]
        });
        self.split("group_disk_bytes_total", "Bytes that the disk moved for it.", groups, "op", |g| {
            [("read", count(g.traffic.disk_read_bytes)), ("write", count(g.traffic.disk_write_bytes))]
        });
        self.split("group_requests_total", "Requests answered, children included.", groups, "op", |g| {
            let t = &g.traffic;
            [
                ("read", t.reads),
                ("write", t.writes),
                ("flush", t.flushes),
                ("trim", t.trims),
                ("zero", t.zeroes),
            ]
            .map(|(op, requests)| (op, count(requests)))
        });
        let mut add =
            |name, help, figure: fn(&GroupOnDisk) -> Option<f64>| self.family(name, help, groups, figure);
        add("group_dirty_bytes", "Answered writes that are not on the disk yet.", |g| {
            count(g.traffic.dirty_bytes)
        });
        add("group_errors_total", "Requests that failed.", |g| count(g.traffic.errors));
        add("group_wait_seconds_total", "Time in iofair's queues, summed over requests.", |g| {
            Some(g.traffic.wait_seconds)
        });
        add("group_disk_seconds_total", "Time on the disk, summed over requests.", |g| {
            Some(g.traffic.disk_seconds)
        });
        add("group_latency_p50_seconds", "Median latency of the last 5 to 10 s.", |g| g.traffic.p50_seconds);
        add("group_latency_p99_seconds", "99th percentile of the last 5 to 10 s.", |g| g.traffic.p99_seconds);
    }

    fn treatment(&mut self, groups: &Labelled<GroupOnDisk>) {
        self.split("group_promise_kept", "1 if the promise is kept, 0 if broken.", groups, "promise", |g| {
            g.treatment.promises().map(|(promise, kept)| (promise.name(), kept.map(f64::from)))
        });
        let help = "1 while its share gives way to another group's promise.";
        self.split("group_share_gave_way", help, groups, "to", |g| {
            let cause = g.treatment.share_gave_way_to.as_deref();
            ["floor", "latency"].map(|promise| (promise, Some(f64::from(cause == Some(promise)))))
        });
        let held = groups.iter().filter_map(|(labels, g)| {
            Some((format!("{labels},{}", label("by", g.treatment.held_by.as_ref()?)), &()))
        });
        self.family("group_held", "1 while something holds the group back.", &held.collect(), |()| Some(1.0));
        let mut add =
            |name, help, figure: fn(&GroupOnDisk) -> Option<f64>| self.family(name, help, groups, figure);
        add("group_throttled_requests_total", "Requests that waited for a cap.", |g| {
            count(g.treatment.throttled_requests)
        });
        add("group_throttled_seconds_total", "Time during which a cap held it.", |g| {
            Some(g.treatment.throttled_seconds)
        });
        add(
            "group_passed_bytes_total",
            "Bytes that went over a limit, from tasks that cannot be held.",
            |g| count(g.treatment.passed_bytes),
        );
        add("group_stalled_seconds_total", "Time in which some task of its cgroups waited for I/O.", |g| {
            g.treatment.stalled_seconds
        });
        add("group_late_requests_total", "Requests over its latency target.", |g| {
            count(g.treatment.late_requests)
        });
        add("group_floor_ratio", "The part of its floor that the disk can meet.", |g| {
            g.treatment.floor_scale
        });
        add(
            "group_would_slow_to_bytes_per_second",
            "What it would get if no group were only watched.",
            |g| g.treatment.would_slow_to.as_ref().map(|it| it.bytes_per_second),
        );
        add("group_share_ratio", "The part of the disk that its weight entitles it to.", |g| g.share);
        add("group_progress_ratio", "Its speed as a part of its speed alone.", |g| g.progress);
    }

    fn volumes(&mut self, volumes: Labelled<Volume>) {
        self.family("volume_failed", "1 while the volume has failed.", &volumes, |v| {
            Some(v.failure.is_some().into())
        });
        let reasons = volumes.iter().filter_map(|(labels, v)| {
            Some((format!("{labels},{}", label("reason", v.failure.as_ref()?)), &()))
        });
        self.family("volume_failure_info", "Always 1, with why it has failed.", &reasons.collect(), |()| {
            Some(1.0)
        });
        self.family("volume_deleted", "1 if its image has been deleted.", &volumes, |v| {
            Some(v.deleted.into())
        });
        self.family("volume_connections", "Clients connected.", &volumes, |v| Some(v.connections as f64));
        self.family("volume_errors_total", "Commands that the disk failed.", &volumes, |v| count(v.errors));
        self.family("volume_failed_bytes", "Dirty data that the disk has refused.", &volumes, |v| {
            count(v.failed_bytes)
        });
    }

    fn family<T>(&mut self, name: &str, help: &str, all: &Labelled<T>, figure: impl Fn(&T) -> Option<f64>) {
        self.split(name, help, all, "", |each| [("", figure(each))]);
    }

    /// A family with several samples for each subject, told apart by the label `by`.
    fn split<T, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        all: &Labelled<T>,
        by: &str,
        figures: impl Fn(&T) -> [(&'static str, Option<f64>); N],
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let mut head = Some(format!("# HELP iofair_{name} {help}\n# TYPE iofair_{name} {kind}\n"));
        for (labels, each) in all {
            for (part, figure) in figures(each) {
                let Some(figure) = figure.filter(|figure| figure.is_finite()) else { continue };
                self.text.extend(head.take());
                // Writing to a string cannot fail.
                let _ = match by {
                    "" => writeln!(self.text, "iofair_{name}{{{labels}}} {figure}"),
                    _ => writeln!(self.text, "iofair_{name}{{{labels},{by}=\"{part}\"}} {figure}"),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_and_unknown_figures_are_left_out() {
        let mut status = Status::default();
        let group = status.groups.entry("a\"} 1\n\\é\x1b[2J".into()).or_default();
        let here = group.disks.entry("sda".into()).or_default();
        (here.traffic.write_bytes, here.treatment.latency_met) = (4096, Some(false));
        here.treatment.share_gave_way_to = Some("latency".into());
        let page = render(&status);
        let labels = r#"group="a\"} 1\n\\é//x1b[2J",disk="sda""#;
        assert!(
            page.contains(&format!("\niofair_group_bytes_total{{{labels},op=\"write\"}} 4096\n")),
            "{page}"
        );
        assert!(page.contains(&format!("\niofair_group_promise_kept{{{labels},promise=\"latency\"}} 0\n")));
        assert!(page.contains(&format!("\niofair_group_share_gave_way{{{labels},to=\"latency\"}} 1\n")));
        assert!(page.contains(&format!("\niofair_group_share_gave_way{{{labels},to=\"floor\"}} 0\n")));
        assert!(!page.contains("promise=\"floor\"") && !page.contains("p99"));
    }
}
