//! A qcow2 image and the backing files under it, which it names and which are not to be trusted.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use imago::FormatCreateBuilder;
use imago::qcow2::Qcow2;
use rustix::fs::{Advice, OFlags, fadvise};

use crate::footprint::Identity;
use crate::{Cause, Clusters, Format, ImageError, ImageSpec, Outline, direct};

const MAX_BASES: usize = 64;
/// For the L1 tables of a whole chain.
const MAX_L1_BYTES: u64 = 4 << 20;
const NEW_CLUSTERS: Clusters = Clusters { bytes: 64 << 10, can_be_zero: true };

/// What the headers of an image and its backing files say, once they have passed every check.
pub(crate) struct CheckedChain {
    /// What the guest sees of the image itself. `None` if that is still to be made.
    pub size: Option<u64>,
    pub clusters: Clusters,
    /// Nearest first, with links resolved. Those in qcow2 format come with their size and clusters.
    pub bases: Vec<(ImageSpec, Option<Clusters>)>,
}

impl CheckedChain {
    /// `found` is what is at the volume's path, unless that is missing or empty.
    pub fn follow(volume: &ImageSpec, found: Option<(&Path, &Identity)>) -> Result<Self, ImageError> {
        if volume.offset != 0 {
            return Err(volume.wrong("offset", "is qcow2, which takes its whole file; leave `offset` out"));
        }
        let top = found.map(|(path, identity)| read(path, identity, !volume.read_only)).transpose();
        let top = top.map_err(|predicate| volume.refused(predicate))?;
        if top.as_ref().is_some_and(|top| top.size == 0) {
            return Err(volume.refused("holds a disk of 0 bytes; give it a size with `qemu-img resize`"));
        }
        let (held, clusters) = top.as_ref().map_or((0, NEW_CLUSTERS), |top| (top.size, top.clusters));
        let largest = clusters.largest_size();
        if let Some(size) = volume.size.filter(|&size| size > largest) {
            let problem = format!("cannot have size {size}: with its clusters, the limit is {largest}");
            return Err(volume.wrong("size", problem));
        }
        if let Some(size) = volume.size.filter(|size| (1..held).contains(size)) {
            let problem =
                format!("holds {held} bytes and cannot shrink to {size}; raise `size` or leave it out");
            return Err(volume.error(Cause::Missing, "size", problem));
        }
        let mut chain = Self { size: top.as_ref().map(|top| top.size), clusters, bases: Vec::new() };
        if let Some((top, (path, identity))) = top.zip(found) {
            chain.add_bases(volume, top, path, identity)?;
        }
        Ok(chain)
    }

    fn add_bases(
        &mut self,
        volume: &ImageSpec,
        top: Outline,
        path: &Path,
        identity: &Identity,
    ) -> Result<(), ImageError> {
        // A device's folder has every other device in it.
        let own = [&volume.path, path].map(Path::parent).into_iter().flatten();
        let own = own.filter(|_| !matches!(identity, Identity::Device(_)));
        let allowed = own.chain(volume.backing_folders.iter().map(PathBuf::as_path));
        let allowed: Vec<_> = allowed.filter_map(|folder| fs::canonicalize(folder).ok()).collect();
        let (mut above, mut seen, mut l1_bytes) =
            (volume.path.clone(), vec![identity.clone()], top.l1_bytes());
        let mut next = top.base;
        while let Some((name, format)) = next.take() {
            // As in QEMU, a relative name starts beside the name of the image above, not beside its link's target.
            above.pop();
            above.push(name);
            let says = |cause, predicate: &dyn std::fmt::Display| {
                volume.error(cause, "path", format_args!("has the backing file {above:?}, which {predicate}"))
            };
            let found =
                fs::canonicalize(&above).and_then(|path| Ok((Identity::of(&fs::metadata(&path)?), path)));
            let (identity, path) =
                found.map_err(|error| says(Cause::Missing, &format_args!("cannot be reached: {error}")))?;
            if !allowed.iter().any(|folder| path.starts_with(folder)) {
                let folder = path.parent().unwrap_or(&path);
                let problem =
                    format!("lies outside its folder; to trust it, add {folder:?} to `backing-folders`");
                return Err(says(Cause::Refused, &problem));
            }
            if !path.is_file() && !matches!(identity, Identity::Device(_)) {
                return Err(says(
                    Cause::Refused,
                    &"is neither a file nor a block device; name one with `qemu-img rebase -u`",
                ));
            }
            if seen.contains(&identity) {
                return Err(says(Cause::Refused, &"makes a loop; mend that with `qemu-img rebase -u`"));
            }
            let outline = (format == Format::Qcow2).then(|| read(&path, &identity, false)).transpose();
            let outline = outline.map_err(|predicate| says(Cause::Refused, &predicate))?;
            l1_bytes += outline.as_ref().map_or(0, Outline::l1_bytes);
            if self.bases.len() == MAX_BASES || l1_bytes > MAX_L1_BYTES {
                let problem = format!(
                    "takes the chain past its limit of {MAX_BASES} files and 4 MiB of L1 tables; shorten it with \
                     `qemu-img rebase`"
                );
                return Err(says(Cause::Refused, &problem));
            }
            seen.push(identity);
            let spec = ImageSpec {
                name: volume.name.clone(),
                path,
                size: outline.as_ref().map(|outline| outline.size),
                read_only: true,
                format: Some(format),
                ..ImageSpec::default()
            };
            self.bases.push((spec, outline.as_ref().map(|outline| outline.clusters)));
            next = outline.and_then(|outline| outline.base);
        }
        Ok(())
    }
}

/// Makes an empty file a blank image.
pub(crate) fn create(file: File, size: u64) -> io::Result<()> {
    let builder = Qcow2::<imago::file::File>::create_builder(file.try_into()?);
    builder.cluster_size(NEW_CLUSTERS.bytes as usize).size(size).create()
}

/// An error is the rest of a sentence whose subject is the file's path.
fn read(path: &Path, identity: &Identity, writes: bool) -> Result<Outline, String> {
    let outline = direct::open(path, identity, OFlags::RDONLY).and_then(|file| {
        // Nothing stays cached in the way of direct writes, or to mislead the next look.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let mut read = |Range { start, end }| {
            let mut bytes = Vec::new();
            (&file).seek(SeekFrom::Start(start))?;
            (&file).take(end - start).read_to_end(&mut bytes)?;
            bytes.resize((end - start) as usize, 0);
            Ok(bytes)
        };
        let outline = Outline::read(&mut read, &|| (&file).seek(SeekFrom::End(0)), writes);
        let _ = fadvise(&file, 0, None, Advice::DontNeed);
        outline
    });
    outline.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => error.to_string(),
        _ => format!("cannot be read: {error}"),
    })
}
