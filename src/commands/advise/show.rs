//! The report as text.

use iofair::table::Table;
use iofair::text::printable;
use iofair::units::{rough_bytes, show_size};

use super::Report;
use super::controls::Works;
use super::facts::{Cgroups, Queue};

const LINE_WIDTH: usize = 100;

pub fn text(report: &Report) -> String {
    let facts = &report.facts;
    let heading = [
        ("Path", facts.path.clone()),
        ("Chain", facts.chain.clone()),
        ("Kernel", facts.kernel.clone()),
        ("Cgroups", facts.cgroups.as_ref().map_or("none with the I/O controller".into(), cgroups)),
    ];
    let mut out: String =
        heading.iter().map(|(name, value)| format!("{name:9}{}\n", printable(value))).collect();

    if !facts.devices.is_empty() {
        let mut table = Table::new(&[
            "DEVICE",
            "NUMBER",
            ">SIZE",
            ">SECTOR",
            "SCHEDULER",
            ">QUEUE DEPTH",
            ">IN DEVICE",
            ">READ-AHEAD",
            "WRITE CACHE",
            "KIND",
        ]);
        facts.devices.iter().for_each(|device| table.row(device_row(device)));
        out += &format!("\n{table}");
    }

    let mut table = Table::new(&["CONTROL", "WORKS", "WHY"]);
    for control in &report.controls {
        let works = match control.works {
            Works::Yes => "yes",
            Works::Partly => "partly",
            Works::No => "no",
            Works::Unknown => "unknown",
        };
        table.row(vec![control.name.into(), works.into(), control.reason.clone()]);
    }
    out += &format!("\n{table}");

    out +=
        "\nRecommendations. Nothing was changed. Kernel settings need root, and last until the next boot.\n";
    for (number, item) in (1..).zip(&report.recommendations) {
        out += &format!("\n{number:2}. {}\n{}", printable(&item.advice), indented(&item.reason));
        out.extend(item.commands.iter().map(|command| format!("        {}\n", printable(command))));
    }
    out
}

fn cgroups(cgroups: &Cgroups) -> String {
    let iocost = if cgroups.iocost_available { "with" } else { "without" };
    format!("v{} at {}, {iocost} iocost", cgroups.version, cgroups.root)
}

fn device_row(device: &Queue) -> Vec<String> {
    let known = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    let kind = match device.rotational {
        _ if !device.bottom => "stacked",
        Some(true) if device.is_virtual => "virtual (claims to rotate)",
        _ if device.is_virtual => "virtual",
        Some(true) => "rotating",
        Some(false) => "flash",
        None => "-",
    };
    vec![
        device.name.clone(),
        device.number.clone(),
        rough_bytes(device.size_bytes as f64),
        device.sector_bytes.to_string(),
        known(device.scheduler.clone()),
        known(device.queue_depth.map(|depth| depth.to_string())),
        known(device.device_queue_depth.map(|depth| depth.to_string())),
        known(device.read_ahead_bytes.map(show_size)),
        known(device.write_cache.clone()),
        kind.into(),
    ]
}

fn indented(paragraph: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in paragraph.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < LINE_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("    {word}")),
        }
    }
    lines.join("\n") + "\n"
}
