//! Where a qcow2 file keeps its tables, and whether iofair can use it. Every number in it is checked here first.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Format, SECTOR_BYTES};

/// The L1 table and the refcount table stay in memory, so each has this limit.
const MAX_TABLE_BYTES: u64 = 4 << 20;
const CLUSTER_BITS: Range<u64> = 9..22;
const ENTRY_BYTES: u64 = 8;
const BACKING_FORMAT: u64 = 0xe279_2aca;
const FEATURE_NAMES: u64 = 0x6803_f857;
const FEATURE_NAME_BYTES: u64 = 48;

const REPAIR: &str = "repair it with `qemu-img check -r all`";
const CONVERT: &str = "make a copy without that with `qemu-img convert -O qcow2`";
/// The incompatible features in the order of their bits, each with its way out.
const INCOMPATIBLE: [(&str, &str); 5] = [
    ("was not closed cleanly while it used lazy refcounts", REPAIR),
    ("is marked as corrupt", REPAIR),
    ("keeps its data in an external data file, which iofair does not support", CONVERT),
    ("is compressed with zstd, which iofair does not support", CONVERT),
    ("has extended L2 entries (subclusters), which iofair does not support", CONVERT),
];

/// What a cluster holds, unless that is data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Header,
    L1Table,
    L2Table,
    RefcountTable,
    RefcountBlock,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Header => "header",
            Self::L1Table => "L1 table",
            Self::L2Table => "L2 table",
            Self::RefcountTable => "refcount table",
            Self::RefcountBlock => "refcount block",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clusters {
    pub bytes: u64,
    /// A table can say that one reads as zeroes, which it cannot in version 2.
    pub can_be_zero: bool,
}

impl Clusters {
    /// How much of the guest's disk one L2 table describes.
    pub fn table_reach(self) -> u64 {
        self.bytes / ENTRY_BYTES * self.bytes
    }

    /// The most that an image may grow to.
    pub(crate) fn largest_size(self) -> u64 {
        MAX_TABLE_BYTES / ENTRY_BYTES * self.table_reach()
    }
}

/// A qcow2 file's header, and which of its clusters hold tables.
#[derive(Debug)]
pub struct Outline {
    /// What the guest sees, in whole sectors.
    pub size: u64,
    pub clusters: Clusters,
    /// As the file spells it.
    pub base: Option<(PathBuf, Format)>,
    l1_table: Range<u64>,
    refcount_table: Range<u64>,
    refcount_bits: u64,
    /// For each refcount block that it had when it was read, by offset: the first cluster that it counts.
    counted_from: BTreeMap<u64, u64>,
    /// By the cluster's offset.
    roles: BTreeMap<u64, Role>,
}

/// Gives a range of the file, with zeroes for what lies past its end.
type Read<'a> = &'a mut dyn FnMut(Range<u64>) -> io::Result<Vec<u8>>;

impl Outline {
    /// Where the header says where the refcount table is.
    pub const REFCOUNT_TABLE_FIELDS: Range<usize> = 48..60;
    pub const SIZE_FIELD: Range<usize> = 24..32;

    /// The text of an `InvalidData` error is the rest of a sentence whose subject is the file's path.
    pub fn read(read: Read, length: &dyn Fn() -> io::Result<u64>, writes: bool) -> io::Result<Self> {
        let cluster_bytes = check_features(&read(0..SECTOR_BYTES)?, writes).map_err(invalid)?;
        let mut outline = Self::parse(&read(0..cluster_bytes)?).map_err(invalid)?;
        let refcounts = writes.then(|| (Role::RefcountTable, outline.refcount_table.clone()));
        for (role, table) in [(Role::L1Table, outline.l1_table.clone())].into_iter().chain(refcounts) {
            if table.end - table.start > MAX_TABLE_BYTES {
                let (name, bytes) = (role.name(), table.end - table.start);
                return Err(invalid(format!(
                    "has a huge {name}: {bytes} bytes, where the limit is 4 MiB; give it larger clusters with \
                     `qemu-img convert -O qcow2`"
                )));
            }
            let end = length()?;
            table.clone().step_by(cluster_bytes as usize).try_for_each(|at| outline.add(role, at, end))?;
            let entries = read(table)?;
            // After the entries, as the file may be in use and growing.
            outline.add_entries(role, &entries, length()?)?;
            if role == Role::RefcountTable {
                outline.add_blocks(&entries)?;
            }
        }
        Ok(outline)
    }

    pub fn role(&self, offset: u64) -> Option<Role> {
        self.roles.get(&(offset & !(self.clusters.bytes - 1))).copied()
    }

    /// The memory that its L1 table takes.
    pub(crate) fn l1_bytes(&self) -> u64 {
        self.l1_table.end - self.l1_table.start
    }

    /// Takes note of the tables that these entries of the L1 or refcount table point at.
    pub fn add_entries(&mut self, table: Role, entries: &[u8], length: u64) -> io::Result<()> {
        let (role, flags) = match table {
            Role::L1Table => (Role::L2Table, 1 << 63),
            _ => (Role::RefcountBlock, 0),
        };
        let offsets = entries.chunks_exact(ENTRY_BYTES as usize).map(|entry| number(entry, 0..8) & !flags);
        offsets.filter(|&at| at != 0).try_for_each(|at| self.add(role, at, length))
    }

    /// Fails if the cluster is a refcount block that calls a table free, so that a new one would overwrite it.
    pub fn check_refcounts(&self, offset: u64, block: &[u8]) -> io::Result<()> {
        let Some(&first) = self.counted_from.get(&offset) else { return Ok(()) };
        let is_free = |at: u64| {
            let bit = (at - first) / self.clusters.bytes * self.refcount_bits;
            let bytes = (bit / 8) as usize..(bit + self.refcount_bits).div_ceil(8) as usize;
            (number(block, bytes) >> (bit % 8)) << (64 - self.refcount_bits) == 0
        };
        let mut tables = self.roles.range(first..first.saturating_add(self.block_reach()));
        tables.find(|(at, _)| is_free(**at)).map_or(Ok(()), |(&at, &role)| Err(uncounted(role, at)))
    }

    /// How much of the file one refcount block counts.
    fn block_reach(&self) -> u64 {
        self.clusters.bytes * 8 / self.refcount_bits * self.clusters.bytes
    }

    fn add_blocks(&mut self, entries: &[u8]) -> io::Result<()> {
        let blocks: Vec<_> =
            entries.chunks_exact(ENTRY_BYTES as usize).map(|entry| number(entry, 0..8)).collect();
        let reach = self.block_reach();
        let present = blocks.iter().zip(0u64..).filter(|(at, _)| **at != 0);
        self.counted_from = present.map(|(&at, index)| (at, index.saturating_mul(reach))).collect();
        let has_none = |at: u64| blocks.get((at / reach) as usize).is_none_or(|&block| block == 0);
        self.roles
            .iter()
            .find(|(at, _)| has_none(**at))
            .map_or(Ok(()), |(&at, &role)| Err(uncounted(role, at)))
    }

    fn add(&mut self, role: Role, offset: u64, length: u64) -> io::Result<()> {
        let problem = if !offset.is_multiple_of(self.clusters.bytes) {
            "does not start a cluster".to_owned()
        } else if offset >= length {
            format!("is out of range, as the file has {length} bytes")
        } else if let Some(other) = self.roles.insert(offset, role) {
            format!("overlaps its {}", other.name())
        } else {
            return Ok(());
        };
        Err(invalid(damaged(format!("its {} at byte {offset} {problem}", role.name()))))
    }

    fn parse(header: &[u8]) -> Result<Self, String> {
        let (cluster_bytes, is_version_3) = (header.len() as u64, number(header, 4..8) == 3);
        let clusters = Clusters { bytes: cluster_bytes, can_be_zero: is_version_3 };
        let table = |start: u64, bytes: u64| start..start.saturating_add(bytes);
        let (size, l1_entries) = (number(header, Self::SIZE_FIELD), number(header, 36..40));
        if size.div_ceil(clusters.table_reach()) > l1_entries {
            return Err(damaged(format!("its L1 table of {l1_entries} entries cannot hold {size} bytes")));
        }
        let refcount_table = table(number(header, 48..56), number(header, 56..60) * cluster_bytes);
        if refcount_table.is_empty() {
            return Err(damaged("it has no refcount table"));
        }
        let name = table(number(header, 8..16), number(header, 16..20));
        let extensions_at = if is_version_3 { number(header, 100..104) } else { 72 };
        let extensions_end = if name.start == 0 { cluster_bytes } else { name.start };
        let format = base_format(part(header, extensions_at..extensions_end)?)?;
        let name = (name.start > 0 && !name.is_empty()).then(|| part(header, name)).transpose()?;
        Ok(Self {
            size: size / SECTOR_BYTES * SECTOR_BYTES,
            clusters,
            base: name.map(|name| base(OsStr::from_bytes(name).into(), format)).transpose()?,
            l1_table: table(number(header, 40..48), l1_entries * ENTRY_BYTES),
            refcount_table,
            refcount_bits: if is_version_3 { 1 << number(header, 96..100) } else { 16 },
            counted_from: BTreeMap::new(),
            roles: [(0, Role::Header)].into(),
        })
    }
}

/// Returns the size of a cluster.
fn check_features(header: &[u8], writes: bool) -> Result<u64, String> {
    let version = number(header, 4..8);
    let feature = |at: usize| if version == 3 { number(header, at..at + 8) } else { 0 };
    let (incompatible, cleared_by_writers, cluster_bits) = (feature(72), feature(88), number(header, 20..24));
    let unwritable = |what, way| Err(format!("has {what}, beside which iofair does not write; {way}"));
    if !header.starts_with(b"QFI\xfb") {
        Err("is not a qcow2 image; correct `format`, or convert it with `qemu-img convert -O qcow2`".into())
    } else if !(2..=3).contains(&version) {
        Err(format!("has version {version} of qcow, not 2 or 3; convert it with `qemu-img convert -O qcow2`"))
    } else if number(header, 32..36) != 0 {
        Err(format!("uses encryption, which iofair does not support; {CONVERT}"))
    } else if incompatible != 0 {
        let unknown = ("uses a feature of qcow2 that iofair does not know", CONVERT);
        let (what, way) = INCOMPATIBLE.get(incompatible.trailing_zeros() as usize).unwrap_or(&unknown);
        Err(format!("{what}; {way}"))
    } else if !CLUSTER_BITS.contains(&cluster_bits) {
        Err(damaged(format!("its cluster size of 2^{cluster_bits} is not from 512 bytes to 2 MiB")))
    } else if version == 3 && (number(header, 96..100) > 6 || number(header, 100..104) < 104) {
        Err(damaged("its header has an impossible length or refcount width"))
    } else if writes && number(header, 60..64) != 0 {
        unwritable("internal snapshots", "delete them with `qemu-img snapshot -d`, or set `read-only = true`")
    } else if writes && cleared_by_writers != 0 {
        unwritable(
            "persistent bitmaps",
            "remove them with `qemu-img bitmap --remove`, or set `read-only = true`",
        )
    } else {
        Ok(1 << cluster_bits)
    }
}

/// Finds the backing file's format among the header's extensions.
fn base_format(mut extensions: &[u8]) -> Result<Option<&[u8]>, String> {
    let mut format = None;
    while extensions.len() >= 8 && number(extensions, 0..4) != 0 {
        let (kind, len) = (number(extensions, 0..4), number(extensions, 4..8));
        let data = part(extensions, 8..8 + len)?;
        if kind == FEATURE_NAMES && len % FEATURE_NAME_BYTES != 0 {
            return Err(damaged("its table of feature names is cut short"));
        }
        format = format.or((kind == BACKING_FORMAT).then_some(data));
        extensions = extensions.get(8 + len.next_multiple_of(8) as usize..).unwrap_or_default();
    }
    Ok(format)
}

/// A guest can make its raw image look like anything, so the format is never guessed.
fn base(name: PathBuf, format: Option<&[u8]>) -> Result<(PathBuf, Format), String> {
    match format {
        Some(b"raw" | b"file" | b"host_device") => Ok((name, Format::Raw)),
        Some(b"qcow2") => Ok((name, Format::Qcow2)),
        Some(other) => Err(format!(
            "has the backing file {name:?} in the format {:?}; convert that to raw or qcow2",
            String::from_utf8_lossy(other)
        )),
        None => Err(format!(
            "does not state the format of its backing file {name:?}; add it with `qemu-img rebase -u -F FORMAT`"
        )),
    }
}

fn number(bytes: &[u8], at: Range<usize>) -> u64 {
    bytes[at].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn part(header: &[u8], Range { start, end }: Range<u64>) -> Result<&[u8], String> {
    let part =
        usize::try_from(end).ok().filter(|_| start <= end).and_then(|end| header.get(start as usize..end));
    part.ok_or_else(|| damaged("its header does not fit in its first cluster"))
}

fn damaged(how: impl std::fmt::Display) -> String {
    format!("is a damaged qcow2 image: {how}; examine it with `qemu-img check`")
}

fn uncounted(role: Role, offset: u64) -> io::Error {
    invalid(damaged(format!("its {} at byte {offset} has no refcount", role.name())))
}

fn invalid(predicate: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, predicate)
}
