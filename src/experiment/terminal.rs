//! The report as text. The verdict comes last, where the eye lands.

use iofair::text::printable;
use iofair_bench::{Plan, Report};

use super::verdict::Verdict;
use super::{introduction, tables};

fn lines(prefix: &str, lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| format!("{prefix}{}\n", printable(&line))).collect()
}

pub fn text(report: &Report, plan: &Plan, verdict: &Verdict) -> String {
    let mut parts =
        vec![lines("", [tables::title(report)]) + &lines("", introduction::sentences(report, plan))];
    for run in &report.runs {
        let (table, broken) = (tables::jobs(report, run).text(), tables::broken_promises(run));
        parts.push(format!("{}\n{table}{}", tables::heading(run), lines("Not kept: ", broken)));
    }
    parts.push(tables::summary(report).text());
    parts.extend(Some(lines("Note: ", tables::remarks(report))).filter(|notes| !notes.is_empty()));
    let Verdict { heading, sentences, next } = verdict;
    parts.push(format!("{heading}\n{}", lines("  ", sentences.clone())));
    parts.push(format!("Next, {}:\n{}", next.purpose, lines("  ", [next.command.to_string()])));
    parts.join("\n")
}
