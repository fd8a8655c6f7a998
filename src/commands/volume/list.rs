//! The table of `iofair volume list`.

use iofair::control::volumes::{Listed, Listing};
use iofair::table::{Table, or_dash};
use iofair::text::printable;
use iofair::units::show_size;

pub fn table(listing: &Listing) -> String {
    let mut table = Table::new(&["VOLUME", ">SIZE", "FORMAT", "GROUP", "STATE", ">CLIENTS", "ADDRESS"]);
    let mut notes = Vec::new();
    for (name, volume) in &listing.volumes {
        let addresses: Vec<_> =
            volume.nbd.first().into_iter().chain(&volume.vhost_user).chain(&volume.ublk).cloned().collect();
        table.row(vec![
            name.clone(),
            or_dash(volume.size_bytes.map(show_size)),
            volume
                .snapshot_of
                .as_ref()
                .map_or(volume.format.clone(), |origin| format!("snapshot of {origin}")),
            volume.group.clone(),
            state(volume),
            volume.clients.len().to_string(),
            or_dash((!addresses.is_empty()).then(|| addresses.join(" "))),
        ]);
        notes.extend(volume.failure.iter().map(|why| format!("! failed: {}\n", printable(why))));
    }
    format!("{table}{}", notes.concat())
}

fn state(volume: &Listed) -> String {
    match volume.migration.as_deref() {
        Some("local") => format!("{}, migrating", volume.state),
        Some(direction) => format!("{}, {direction}", volume.state),
        None => volume.state.clone(),
    }
}
