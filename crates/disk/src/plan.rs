//! Works out what serving a set of volumes would do, without changing or locking anything.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::busy::{self, Busy};
use crate::claims::Claims;
use crate::footprint::{Extent, Footprint, Identity, Route, Tracer};
use crate::record::Record;
use crate::spec::Volume;
use crate::{Device, ImageError, ImageSpec, Location, SECTOR_BYTES, Topology};

/// The most that `offset` or `size` may be, so that their sum is always a valid number.
const MAX_END_BYTES: u64 = 1 << 62;

/// What serving a volume does to its file first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Create,
    Grow { from_bytes: u64 },
}

/// A volume as it would be served.
#[derive(Clone, Debug)]
pub struct Plan {
    /// With links resolved.
    pub path: PathBuf,
    pub offset: u64,
    pub size: u64,
    /// What lies under `path`, or under the spec's `disk`.
    pub location: Location,
    /// The name of the disk whose scheduler it shares.
    pub disk: String,
    pub change: Option<Change>,
    /// Whole sentences about what is allowed but may surprise.
    pub notices: Vec<String>,
    pub(crate) identity: Identity,
    /// Set if `path` is a block device.
    pub(crate) device: Option<Device>,
    pub(crate) footprint: Footprint,
}

impl Plan {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }
}

/// Reads the record of served images, when it is first needed.
type History<'a> = &'a dyn Fn() -> &'a io::Result<BTreeSet<PathBuf>>;

/// What is at a volume's path now.
struct Target {
    path: PathBuf,
    identity: Identity,
    device: Option<Device>,
    /// `None` if it is missing.
    length: Option<u64>,
}

pub(crate) fn inspect(
    topology: &Topology,
    record: &Record,
    specs: &[ImageSpec],
) -> Result<Vec<Plan>, ImageError> {
    let tracer = Tracer { topology, mounts: &topology.mounts(), filesystems: None };
    let history = LazyCell::new(|| record.paths());
    let targets: Vec<_> =
        Volume::all(specs).map(|volume| find(volume, topology, &|| &history)).collect::<Result<_, _>>()?;

    // Volumes may share a file, which then ends where the last of them does.
    let mut lengths = BTreeMap::new();
    for (volume, target) in Volume::all(specs).zip(&targets) {
        let needed = needed_length(volume, target)?;
        let length = lengths.entry(&target.identity).or_insert(target.length.unwrap_or(0));
        *length = needed.max(*length);
    }

    let planned = Volume::all(specs)
        .zip(&targets)
        .map(|(volume, target)| plan(volume, target, lengths[&target.identity], &tracer));
    let mut plans: Vec<_> = planned.collect::<Result<_, _>>()?;
    let (busy, mut claims) =
        (Busy::survey(&tracer, plans.iter().map(|plan| &plan.footprint)), Claims::default());
    for volume @ Volume { index, spec } in Volume::all(specs) {
        refuse_if_busy(volume, &plans[index], &busy)?;
        for other in claims.add(index, spec.read_only, &plans[index].footprint) {
            let notice = compare(volume, &plans[index], &specs[other], &plans[other])?;
            plans[index].notices.extend(notice);
        }
    }
    Ok(plans)
}

fn find<'a>(volume: Volume, topology: &Topology, history: History<'a>) -> Result<Target, ImageError> {
    let found = fs::canonicalize(&volume.spec.path).and_then(|path| Ok((fs::metadata(&path)?, path)));
    let (metadata, path) = match found {
        Ok(found) => found,
        Err(error) if error.kind() == ErrorKind::NotFound => return find_place(volume, history()),
        Err(error) => return Err(volume.wrong("path", format_args!("cannot be reached: {error}"))),
    };
    let identity = Identity::of(&metadata);
    let device = match identity {
        Identity::Device(number) => {
            Some(topology.device(number).map_err(|e| volume.refused(format_args!("is unusable: {e}")))?)
        }
        _ if metadata.is_file() => None,
        _ => {
            let kind = describe(&metadata);
            return Err(volume.wrong("path", format_args!("is {kind}; name a raw file or a block device")));
        }
    };
    let length = device.as_ref().map_or(metadata.len(), |device| device.size_bytes);
    Ok(Target { path, identity, device, length: Some(length) })
}

fn describe(metadata: &Metadata) -> &'static str {
    match metadata.file_type() {
        kind if kind.is_dir() => "a directory",
        kind if kind.is_fifo() => "a named pipe",
        kind if kind.is_socket() => "a socket",
        _ => "a character device",
    }
}

/// Decides whether a missing image may be created, and where.
fn find_place(volume: Volume, history: &io::Result<BTreeSet<PathBuf>>) -> Result<Target, ImageError> {
    let given = &volume.spec.path;
    let missing = |advice: &str| volume.wrong("path", format_args!("does not exist{advice}"));
    if let Ok(target) = fs::read_link(given) {
        let target = target.display();
        return Err(missing(&format!(": it links to {target}, which is missing. Is its disk mounted?")));
    }
    let name = given.file_name().filter(|_| !given.as_os_str().as_bytes().ends_with(b"/"));
    let parent = given.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let folder = fs::canonicalize(parent).and_then(|folder| Ok((fs::metadata(&folder)?, folder)));
    let (Some(name), Ok((metadata, folder))) = (name, folder) else {
        return Err(missing(", nor does its folder. Mount its disk, or create the folder"));
    };
    let path = folder.join(name);
    if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        return Err(missing(". Is the device attached? iofair creates no files in /dev"));
    }
    let history = match history.as_ref().map(|served| served.contains(given) || served.contains(&path)) {
        Ok(false) => None,
        Ok(true) => Some("iofair has served it before".to_owned()),
        Err(error) => Some(format!("iofair may have served it before ({error})")),
    };
    if let Some(history) = history {
        let quoted = given.to_string_lossy().replace('\'', r"'\''");
        return Err(volume.refused(format_args!(
            "is missing, and {history}. Is its disk mounted? To start afresh with a blank volume, \
             create an empty file there: install -m 600 /dev/null '{quoted}'"
        )));
    }
    if volume.spec.size.is_none() {
        return Err(missing("; correct the path, or set `size` to have it created"));
    }
    let identity =
        Identity::Planned { filesystem: metadata.dev(), folder_inode: metadata.ino(), name: name.into() };
    Ok(Target { path, identity, device: None, length: None })
}

/// Checks `offset` and `size`, and returns how long they need the file to be.
fn needed_length(volume: Volume, target: &Target) -> Result<u64, ImageError> {
    let ImageSpec { offset, size, read_only, .. } = *volume.spec;
    let sector = target.device.as_ref().map_or(SECTOR_BYTES, |device| device.sector_bytes.into());
    for (key, value) in [("offset", offset), ("size", size.unwrap_or(0))] {
        if value > MAX_END_BYTES {
            return Err(volume.wrong(key, format_args!("cannot have {key} {value}: the limit is 4 EiB")));
        }
        if value % sector != 0 {
            let next = value.next_multiple_of(sector);
            return Err(volume.wrong(
                key,
                format_args!(
                    "is served in whole {sector}-byte sectors, and {key} {value} is not; try {next}"
                ),
            ));
        }
    }
    let Some(size) = size else { return Ok(0) };
    if size == 0 {
        return Err(volume.wrong("size", "cannot have size 0; leave `size` out to serve all of it"));
    }
    let end = offset + size;
    match target.length {
        Some(length) if end > length && (read_only || target.device.is_some()) => {
            let what = if target.device.is_some() { "a device" } else { "a read-only image" };
            Err(volume.wrong(
                "size",
                format_args!(
                    "holds {length} bytes, but offset and size end at {end}, and {what} cannot grow; \
                     lower `size` or leave it out"
                ),
            ))
        }
        _ => Ok(end),
    }
}

fn plan(volume: Volume, target: &Target, final_length: u64, tracer: &Tracer) -> Result<Plan, ImageError> {
    let ImageSpec { offset, size, .. } = *volume.spec;
    let size = size.unwrap_or(final_length.saturating_sub(offset));
    if size == 0 {
        return Err(match offset {
            0 => volume.wrong("path", "is empty; set `size` to have a file grown"),
            _ => {
                volume.wrong("offset", format_args!("holds {final_length} bytes, none after offset {offset}"))
            }
        });
    }
    let range = offset..offset + size;
    let (change, footprint) = match target.length {
        Some(from_bytes) => (
            (range.end > from_bytes).then_some(Change::Grow { from_bytes }),
            tracer.path(&target.path, range),
        ),
        None => {
            let (identity, path) = (target.identity.clone(), target.path.clone());
            (Some(Change::Create), Footprint(vec![Extent { identity, path, range, route: Route::Alias }]))
        }
    };
    let location = locate(volume, target, tracer)?;
    let mut notices = Vec::new();
    if let Some(Change::Grow { from_bytes: from @ 1.. }) = change {
        notices.push(volume.says(format_args!("holds {from} bytes, and grows to {}", offset + size)));
    }
    Ok(Plan {
        path: target.path.clone(),
        offset,
        size,
        disk: location.disk_name(),
        location,
        change,
        notices,
        identity: target.identity.clone(),
        device: target.device.clone(),
        footprint,
    })
}

fn locate(volume: Volume, target: &Target, tracer: &Tracer) -> Result<Location, ImageError> {
    let under = |path| tracer.topology.locate_among(tracer.mounts, path);
    if let Some(disk) = &volume.spec.disk {
        return under(disk).map_err(|error| {
            volume
                .wrong("disk", format_args!("has `disk` {}, which cannot be found: {error}", disk.display()))
        });
    }
    let unplaced = |error| volume.refused(format_args!("is on a disk that cannot be found: {error}"));
    let folder = || under(target.path.parent().unwrap_or(&target.path)).map_err(unplaced);
    if target.length.is_none() {
        return folder();
    }
    let location = under(&target.path).map_err(unplaced)?;
    // Opening a file of an overlay for writing copies it to the layer that new files go to.
    let is_overlay =
        |location: &Location| location.filesystem.as_ref().is_some_and(|fs| fs.kind == "overlay");
    if is_overlay(&location) && !volume.spec.read_only {
        return Ok(Some(folder()?).filter(is_overlay).unwrap_or(location));
    }
    Ok(location)
}

fn refuse_if_busy(volume: Volume, plan: &Plan, busy: &Busy) -> Result<(), ImageError> {
    let read_only = volume.spec.read_only;
    // Reading a file that is also loop-mounted, such as an installer's image, harms nobody.
    if read_only && plan.device.is_none() {
        return Ok(());
    }
    if let Some(reason) = busy.reason(&plan.footprint).or_else(|| busy::held(plan.device.as_ref()?)) {
        return Err(volume.refused(format_args!("is in use: {reason}")));
    }
    if !read_only && plan.device.as_ref().is_some_and(|device| device.count("ro") != 0) {
        return Err(volume.wrong("read-only", "is a read-only device; set `read-only = true`"));
    }
    Ok(())
}

/// Refuses an overlap that could corrupt data or serve stale data, and returns a notice for any other.
fn compare(
    volume: Volume,
    plan: &Plan,
    other: &ImageSpec,
    other_plan: &Plan,
) -> Result<Option<String>, ImageError> {
    let Some(shared) = plan.footprint.overlap(&other_plan.footprint) else { return Ok(None) };
    let overlap = || {
        let (name, path, layer) = (&other.name, other.path.display(), shared.path.display());
        format!("overlaps volume {name:?} ({path}) in {layer}")
    };
    match (volume.spec.read_only, other.read_only) {
        (true, true) => Ok(None),
        // Through two layers there would be two caches, and the reader could get old data.
        (true, false) | (false, true) if plan.identity == other_plan.identity => {
            Ok(Some(volume.says(format_args!("{}, so the read-only one sees the other's writes", overlap()))))
        }
        _ => Err(volume.wrong(
            "path",
            format_args!("{}; part them with `offset` and `size`, or make both read-only", overlap()),
        )),
    }
}
