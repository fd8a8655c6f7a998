//! The report as one page that needs no other file and runs no script.

use iofair::text::markup;
use iofair::units::show_size;
use iofair_bench::{Plan, Report};

use super::svg::colour;
use super::tables::{self, Grid};
use super::verdict::Verdict;
use super::{chart, introduction};

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white; max-width: 960px;
  margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.8em; border-top: 1px solid #dde2e7; padding-top: 1em }
svg { width: 100%; display: block }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); gap: 20px; margin-top: 1em }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: 3px 14px 3px 0; text-align: left; border-bottom: 1px solid #eef1f4 }
.number { text-align: right; white-space: nowrap }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px }
.verdict { background: #f3f6f9; border-left: 4px solid #d9480f; padding: 0.2em 1.2em; margin-bottom: 1.5em }
.verdict h2 { border: 0; margin: 0.7em 0 0; padding: 0 }
code { background: white; padding: 2px 6px; user-select: all }
.broken { color: #b02a1e }";

pub fn page(report: &Report, plan: &Plan, verdict: &Verdict) -> String {
    let title = markup(&tables::title(report));
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>iofair: {title}</title>\n<style>{STYLE}\n</style>\n<h1>{title}</h1>\n{}{}{}\n{}",
        opening(verdict),
        paragraphs(&introduction::sentences(report, plan)),
        chart::headline(report),
        table(&tables::summary(report), false),
    );
    for run in &report.runs {
        page += &format!(
            "<h2>{}</h2>\n{}{}<div class=\"pair\">\n{}\n{}\n</div>\n",
            tables::heading(run),
            table(&tables::jobs(report, run), true),
            list("broken", tables::broken_promises(run).iter().map(|promise| format!("Not kept: {promise}"))),
            chart::latencies(report, run),
            chart::timeline(report, run),
        );
    }
    page += &format!("<h2>Method</h2>\n{}", list("method", method(report, plan).into_iter()));
    page + &table(&groups(plan), false) + &list("notes", tables::remarks(report).into_iter()) + "</html>\n"
}

fn opening(Verdict { heading, sentences, next }: &Verdict) -> String {
    format!(
        "<section class=\"verdict\">\n<h2>{heading}</h2>\n{}<p>Next, {}: <code>{}</code></p>\n</section>\n",
        paragraphs(sentences),
        next.purpose,
        markup(&next.command.to_string()),
    )
}

fn paragraphs(texts: &[String]) -> String {
    texts.iter().map(|text| format!("<p>{}</p>\n", markup(text))).collect()
}

/// With `keyed`, each row is a job and starts with that job's colour.
fn table(grid: &Grid, keyed: bool) -> String {
    let class = |column: usize| if grid.headings[column].starts_with('>') { " class=\"number\"" } else { "" };
    let mut html = "<div class=\"table\"><table>\n<tr>".to_owned();
    for (column, heading) in grid.headings.iter().enumerate() {
        html += &format!("<th{}>{}</th>", class(column), heading.trim_start_matches('>'));
    }
    for (index, row) in grid.rows.iter().enumerate() {
        html += "</tr>\n<tr>";
        let mut key =
            keyed.then(|| format!("<span class=\"key\" style=\"background: {}\"></span>", colour(index)));
        for (column, cell) in row.iter().enumerate() {
            html += &format!("<td{}>{}{}</td>", class(column), key.take().unwrap_or_default(), markup(cell));
        }
    }
    html + "</tr>\n</table></div>\n"
}

fn list(class: &str, items: impl Iterator<Item = String>) -> String {
    let items: String = items.map(|item| format!("<li>{}</li>\n", markup(&item))).collect();
    if items.is_empty() { items } else { format!("<ul class=\"{class}\">\n{items}</ul>\n") }
}

fn groups(plan: &Plan) -> Grid {
    let rows = plan.groups.iter().map(|group| vec![group.name.clone(), tables::settings(&group.settings)]);
    Grid { headings: vec!["Group", "Settings"], rows: rows.collect() }
}

fn method(report: &Report, plan: &Plan) -> Vec<String> {
    let (version, device, size) = (env!("CARGO_PKG_VERSION"), &report.device, show_size(plan.disk_bytes));
    vec![
        match (report.simulated, report.cgroups) {
            (true, _) => format!("Simulated by iofair {version} in virtual time, on a model of {device}. No disk was measured."),
            (_, true) => format!("Measured by iofair {version} on {device}, with real processes in cgroups, in scratch files of {size}."),
            _ => format!("Measured by iofair {version} on {device}, through its own engine, in a scratch file of {size}."),
        },
        format!(
            "Each job ran alone, and then all ran together under each scheduler, for {} s at most. Figures leave out \
             each job's ramp. Latency runs from a request's arrival to its reply, flushes included.",
            report.limit_seconds
        ),
        match report.repeats {
            1 => "Each run was done once.".to_owned(),
            repeats => format!(
                "Each run was done {repeats} times. Speeds are means, the spread is half their range, \
                 and throughput over time is from the first."
            ),
        },
        "A weight promises a group its share of its speed alone, less what caps, floors, latency targets and \
         priorities take. It counts as kept within 10%, and the other promises within 5%."
            .to_owned(),
    ]
}
