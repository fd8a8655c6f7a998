//! A trace's requests, sorted by tenant into a temporary file, so that each replay reads only its own.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use iofair_sched::Op;
use serde::{Deserialize, Serialize};

const RECORD_BYTES: usize = 32;
/// A tenant's records are stored in chunks of this many. Its last chunk is padded.
pub const CHUNK_RECORDS: usize = 256;
const CHUNK_BYTES: usize = CHUNK_RECORDS * RECORD_BYTES;
const OPS: [Op; 5] = [Op::Read, Op::Write, Op::Flush, Op::Trim, Op::Zero];

/// A request as it was recorded.
#[derive(Clone, Copy)]
pub struct Recorded {
    pub time: Duration,
    /// The number of its file or device.
    pub file: u16,
    pub op: Op,
    pub flushes_first: bool,
    pub offset: u64,
    pub len: u64,
}

impl Recorded {
    fn to_bytes(self) -> [[u8; 8]; 4] {
        let op = OPS.iter().position(|op| *op == self.op).unwrap_or_default() as u64;
        let small = u64::from(self.file) << 32 | op << 48 | u64::from(self.flushes_first) << 56;
        [self.time.as_secs(), small | u64::from(self.time.subsec_nanos()), self.offset, self.len]
            .map(u64::to_ne_bytes)
    }

    fn from_bytes(bytes: &[u8; RECORD_BYTES]) -> Self {
        let [seconds, small, offset, len] =
            std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        let (time, op) = (Duration::new(seconds, small as u32), OPS[usize::from((small >> 48) as u8)]);
        Self { time, file: (small >> 32) as u16, op, flushes_first: small >> 56 != 0, offset, len }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spool(#[serde(with = "iofair_link::shared")] Arc<File>);

impl PartialEq for Spool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Spool {
    pub fn read_chunk(&self, chunk: u64) -> io::Result<Vec<Recorded>> {
        let mut bytes = [0; CHUNK_BYTES];
        self.0.read_exact_at(&mut bytes, chunk * CHUNK_BYTES as u64)?;
        Ok(bytes.as_chunks().0.iter().map(Recorded::from_bytes).collect())
    }
}

pub struct SpoolWriter {
    file: File,
    written_chunks: u64,
    /// By tenant: the numbers of its chunks, and what is not yet in one.
    tenants: Vec<(Vec<u64>, Vec<u8>)>,
}

impl SpoolWriter {
    pub fn new() -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile()?, written_chunks: 0, tenants: Vec::new() })
    }

    pub fn add(&mut self, tenant: usize, recorded: Recorded) -> io::Result<()> {
        self.tenants.resize_with(self.tenants.len().max(tenant + 1), Default::default);
        let pending = &mut self.tenants[tenant].1;
        pending.extend(recorded.to_bytes().as_flattened());
        if pending.len() == CHUNK_BYTES { self.write_chunk(tenant) } else { Ok(()) }
    }

    fn write_chunk(&mut self, tenant: usize) -> io::Result<()> {
        let (chunks, pending) = &mut self.tenants[tenant];
        pending.resize(CHUNK_BYTES, 0);
        self.file.write_all(pending)?;
        pending.clear();
        chunks.push(self.written_chunks);
        self.written_chunks += 1;
        Ok(())
    }

    /// Also returns each tenant's chunks.
    pub fn finish(mut self) -> io::Result<(Spool, Vec<Vec<u64>>)> {
        (0..self.tenants.len()).try_for_each(|tenant| self.write_chunk(tenant))?;
        Ok((Spool(Arc::new(self.file)), self.tenants.into_iter().map(|(chunks, _)| chunks).collect()))
    }
}
