//! Makes the file of a new snapshot. It has no name, so nothing is left of it when its worker ends.

use std::fs;
use std::io;
use std::path::Path;

use iofair_disk::{Image, Medium, descriptor_path};

use crate::{Origin, Snapshot, Volume};

/// For the copies of a device, and of an image in a folder that takes no new file.
pub(crate) const SPARE_FOLDER: &str = "/var/tmp";

/// The volume must not change until its disk's thread has the result.
pub(crate) fn take(snapshot: &Snapshot, volume: &Volume) -> io::Result<Volume> {
    let original = &volume.image;
    let path = fs::read_link(descriptor_path(&original.file))?;
    let folder = path.parent().filter(|_| original.medium == Medium::File);
    let beside = folder.and_then(|folder| tempfile::tempfile_in(folder).ok());
    let is_beside = beside.is_some();
    let file = beside.map_or_else(|| tempfile::tempfile_in(Path::new(SPARE_FOLDER)), Ok)?;
    // A reflink of a file that holds other volumes too would have those take more room.
    let is_whole =
        original.qcow2.is_some() || original.offset == 0 && original.file.metadata()?.len() == original.size;
    let is_reflink = is_beside && is_whole && rustix::fs::ioctl_ficlone(&file, &original.file).is_ok();
    let own =
        Image::scratch(file, 0, if is_reflink && original.qcow2.is_some() { 0 } else { original.size })?;
    let own = Image { disk: if is_beside { original.disk.clone() } else { own.disk }, ..own };
    let (image, copies) = match is_reflink {
        true => (Image { size: original.size, qcow2: original.qcow2.clone(), ..own }, None),
        false => (original.clone(), Some(own)),
    };
    let image = Image { read_only: true, is_shared: false, ..image };
    let origin = Some(Origin { volume: volume.name.clone(), copies });
    Ok(Volume { origin, ..Volume::new(&snapshot.name, &snapshot.group, image) })
}
