//! A decision of the scheduler, in words.

use iofair::control::trace::Decision;
use iofair::text::printable;
use iofair::units::rough_time;

/// A line whose first two columns are those of a record.
pub fn as_text(decision: &Decision) -> String {
    let (time, disk) = (rough_time(decision.seconds), &decision.disk);
    let words = match &*decision.decision {
        "held" => format!("held {time} {}", reason(decision)),
        "probe" => format!("had {disk} to itself for {time}, to measure its speed alone"),
        "round" if decision.seconds == 0.0 => format!("groups no longer take turns on {disk}"),
        "round" => format!("groups take turns on {disk}, in rounds of {time}"),
        other => format!("{other} of {time} on {disk}"),
    };
    let group = printable(decision.group.as_deref().unwrap_or("-"));
    format!("{:>10.6} {group:<12} > {}", decision.time_seconds, printable(&words))
}

fn reason(decision: &Decision) -> String {
    let other = decision.for_group.as_ref().map_or("another group".to_owned(), |name| format!("{name:?}"));
    match decision.reason.as_deref().unwrap_or_default() {
        "order" => "as the disk was full, and others came first".to_owned(),
        "cap" => format!("by the cap of {other}"),
        "share" => format!("for the share or floor of {other}"),
        "turn" => format!("during the turn of {other}"),
        "probe" => format!("while {other} was measured alone"),
        "pace" => "to keep another group's latency low".to_owned(),
        reason => format!("for {reason}"),
    }
}
