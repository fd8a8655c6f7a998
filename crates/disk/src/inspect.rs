//! Works out what serving a set of volumes would do, without changing or locking anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::chain::CheckedChain;
use crate::footprint::{Footprint, FootprintFinder, NamedRange, Route};
use crate::in_use::{self, KernelUses};
use crate::overlaps::OverlapIndex;
use crate::plan::{MAX_END_BYTES, WHOLE_FILE};
use crate::target::{ServedPaths, Target, find};
use crate::{
    Cause, Change, Clusters, History, ImageError, ImageSpec, Location, Plan, SECTOR_BYTES, Topology, look,
};

/// What was learned of one volume by itself. Its footprint reaches to the end of the file if it has no size.
struct Finding {
    target: Target,
    needed_length: u64,
    location: Location,
    footprint: Footprint,
    bases: Vec<Plan>,
    clusters: Option<Clusters>,
}

/// For each spec, what serving it would do. It ignores locks, so it passes while a daemon serves the images.
///
/// It gives up on a filesystem that is silent for `patience`.
pub fn inspect(
    topology: &Topology,
    history: &History,
    specs: &[ImageSpec],
    patience: Duration,
) -> io::Result<(Vec<Result<Plan, ImageError>>, look::LookThreads)> {
    let mounts = Arc::new(topology.mounts());
    let (owned, served) =
        ((topology.clone(), history.clone(), Arc::clone(&mounts), specs.to_vec()), OnceLock::new());
    let look = move |index: usize| {
        let (topology, history, mounts, specs) = &owned;
        let finder = FootprintFinder { topology, mounts, filesystems: None };
        examine(&specs[index], &finder, &|| served.get_or_init(|| history.paths()))
    };
    let paths = specs.iter().map(|spec| spec.path.clone()).collect();
    let (findings, threads) = look::look_at(paths, &mounts, patience, look)?;

    // Volumes may share a file, which then ends where the last of them does.
    let mut lengths = BTreeMap::new();
    for Finding { target, needed_length, .. } in findings.iter().flatten().flatten() {
        let length = lengths.entry(target.identity.clone()).or_insert(target.length.unwrap_or(0));
        *length = (*needed_length).max(*length);
    }
    let is_new =
        |finding: &Option<Result<Finding, _>>| matches!(finding, Some(Ok(it)) if it.target.length.is_none());
    let created: BTreeSet<_> =
        specs.iter().zip(&findings).filter(|it| is_new(it.1)).map(|it| &it.0.path).collect();
    let planned = specs.iter().zip(findings).map(|(spec, finding)| {
        if spec.size.is_none() && created.contains(&spec.path) {
            return Err(
                spec.wrong("path", "is to be created for another volume; correct the path, or set `size`")
            );
        }
        let silent = || spec.error(Cause::Silent, "path", "is on a disk or mount that does not answer");
        finding.ok_or_else(silent)?.and_then(|it| plan(spec, lengths[&it.target.identity], it))
    });
    let mut plans: Vec<_> = planned.collect();
    let finder = FootprintFinder { topology, mounts: &mounts, filesystems: None };
    let uses = KernelUses::survey(&finder, plans.iter().flatten().map(|plan| &plan.footprint));
    let mut overlaps = OverlapIndex::default();
    for index in 0..plans.len() {
        let (earlier, [Ok(plan), ..]) = plans.split_at_mut(index) else { continue };
        let others: BTreeSet<_> =
            plan.layers().flat_map(|it| overlaps.add(index, it.spec.read_only, &it.footprint)).collect();
        let compared = others
            .into_iter()
            .flat_map(|other| &earlier[other])
            .try_for_each(|other| plan.check_beside(other));
        if let Err(error) = refuse_if_in_use(plan, &uses).and(compared) {
            plans[index] = Err(error);
        }
    }
    Ok((plans, threads))
}

fn examine(
    volume: &ImageSpec,
    finder: &FootprintFinder,
    served: &ServedPaths,
) -> Result<Finding, ImageError> {
    let (mut target, mut bases, mut clusters) = (find(volume, finder.topology, served)?, Vec::new(), None);
    let is_qcow2 = volume.is_qcow2();
    if is_qcow2 {
        let chain = CheckedChain::follow(
            volume,
            (target.length > Some(0)).then_some((&target.path, &target.identity)),
        )?;
        (target.length, clusters) = (chain.size.or(target.length), Some(chain.clusters));
        bases = chain
            .bases
            .iter()
            .map(|base| plan_base(base, volume, finder, served))
            .collect::<Result<_, _>>()?;
    }
    if is_qcow2 && volume.is_shared && target.device.is_some() {
        let problem = "is qcow2 on a block device, whose locks no other host sees; stop its VM to move it";
        return Err(volume.wrong("path", problem));
    }
    let needed_length = needed_length(volume, &target)?;
    let end = if volume.size.is_some() { needed_length } else { target.length.unwrap_or(0) };
    let range = if is_qcow2 { WHOLE_FILE } else { volume.offset..end };
    let footprint = match target.length {
        Some(_) => finder.path(&target.path, range),
        None => {
            let (identity, path) = (target.identity.clone(), target.path.clone());
            Footprint(vec![NamedRange { identity, path, range, route: Route::Alias }])
        }
    };
    Ok(Finding {
        location: locate(volume, &target, finder)?,
        target,
        needed_length,
        footprint,
        bases,
        clusters,
    })
}

fn plan_base(
    (base, clusters): &(ImageSpec, Option<Clusters>),
    volume: &ImageSpec,
    finder: &FootprintFinder,
    served: &ServedPaths,
) -> Result<Plan, ImageError> {
    // What a file names is never a mistake in the policy, which would stop all other volumes.
    let target =
        find(base, finder.topology, served).map_err(|it| ImageError { cause: Cause::Refused, ..it })?;
    let filesystem = |path: &Path| fs::metadata(path).ok().filter(Metadata::is_file).map(|it| it.dev());
    let is_beside = filesystem(&base.path).is_some_and(|it| Some(it) == filesystem(&volume.path));
    let spec = ImageSpec { disk: volume.disk.clone().filter(|_| is_beside), ..base.clone() };
    let (location, footprint) = (locate(&spec, &target, finder)?, finder.path(&target.path, WHOLE_FILE));
    let Target { path, identity, device, length } = target;
    Ok(Plan {
        size: spec.size.or(length).unwrap_or(0),
        disk: location.disk_name(),
        spec,
        path,
        offset: 0,
        location,
        change: None,
        notices: Vec::new(),
        identity,
        device,
        footprint,
        bases: Vec::new(),
        is_base: true,
        clusters: *clusters,
    })
}

/// Checks `offset` and `size`, and returns how long they need the file to be.
fn needed_length(volume: &ImageSpec, target: &Target) -> Result<u64, ImageError> {
    let ImageSpec { offset, size, read_only, .. } = *volume;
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
    let is_fixed = target.device.is_some() && !volume.is_qcow2();
    match target.length {
        Some(length) if end > length && (read_only || is_fixed) => {
            let what = if is_fixed { "a device" } else { "a read-only image" };
            Err(volume.error(
                Cause::Missing,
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

fn plan(volume: &ImageSpec, final_length: u64, finding: Finding) -> Result<Plan, ImageError> {
    let Finding { target, location, mut footprint, bases, clusters, .. } = finding;
    let ImageSpec { offset, size, .. } = *volume;
    let size = size.unwrap_or(final_length.saturating_sub(offset));
    if size == 0 {
        return Err(match offset {
            0 => volume.error(Cause::Missing, "path", "is empty; set `size` to have a file grown"),
            _ => volume.error(
                Cause::Missing,
                "offset",
                format_args!("holds {final_length} bytes, none after offset {offset}"),
            ),
        });
    }
    let end = offset + size;
    let change = match target.length {
        Some(from_bytes) => (end > from_bytes).then_some(Change::Grow { from_bytes }),
        None => Some(Change::Create),
    };
    // Only a file can grow for another volume's sake, and all its names have the same offsets.
    let is_range_of_file = target.device.is_none() && !volume.is_qcow2();
    footprint.0.iter_mut().filter(|_| is_range_of_file).for_each(|named| named.range.end = end);
    let mut notices = Vec::new();
    if let Some(Change::Grow { from_bytes: from @ 1.. }) = change {
        notices.push(volume.says(format_args!("holds {from} bytes, and grows to {end}")));
    }
    let Target { path, identity, device, .. } = target;
    let (spec, disk) = (volume.clone(), location.disk_name());
    Ok(Plan {
        spec,
        path,
        offset,
        size,
        disk,
        location,
        change,
        notices,
        identity,
        device,
        footprint,
        bases,
        is_base: false,
        clusters,
    })
}

fn locate(volume: &ImageSpec, target: &Target, finder: &FootprintFinder) -> Result<Location, ImageError> {
    let under = |path| finder.topology.locate_among(finder.mounts, path);
    if let Some(disk) = &volume.disk {
        return under(disk).map_err(|error| {
            volume.error(
                Cause::Missing,
                "disk",
                format_args!("has `disk` {}, which cannot be found: {error}", disk.display()),
            )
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
    if is_overlay(&location) && !volume.read_only {
        return Ok(Some(folder()?).filter(is_overlay).unwrap_or(location));
    }
    Ok(location)
}

fn refuse_if_in_use(plan: &Plan, uses: &KernelUses) -> Result<(), ImageError> {
    let (volume, read_only) = (&plan.spec, plan.spec.read_only);
    // Reading a file that is also loop-mounted, such as an installer's image, harms nobody.
    if read_only && plan.device.is_none() {
        return Ok(());
    }
    if let Some(reason) = uses.reason(&plan.footprint).or_else(|| in_use::held(plan.device.as_ref()?)) {
        return Err(volume.refused(format_args!("is in use: {reason}")));
    }
    if !read_only && plan.device.as_ref().is_some_and(|device| device.count("ro") != 0) {
        return Err(volume.error(
            Cause::Missing,
            "read-only",
            "is a read-only device; set `read-only = true`",
        ));
    }
    Ok(())
}
