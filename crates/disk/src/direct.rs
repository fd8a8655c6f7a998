//! Opens files safely, and finds out whether and how they take `O_DIRECT`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, fcntl_getfl, fcntl_setfl, statx};

use crate::Location;
use crate::footprint::Identity;

const MIN_ALIGNMENT: u32 = 512;
const MAX_ALIGNMENT: u32 = 4096;

/// Opens what was inspected earlier. Had a named pipe taken its place, a plain open would wait forever.
pub(crate) fn open(path: &Path, expected: &Identity, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if Identity::of(&file.metadata()?) != *expected {
        return Err(io::Error::other("it was replaced while being opened; try again"));
    }
    set_flag(&file, OFlags::NONBLOCK, false)?;
    Ok(file)
}

fn set_flag(file: &File, flag: OFlags, on: bool) -> io::Result<()> {
    let mut flags = fcntl_getfl(file)?;
    flags.set(flag, on);
    Ok(fcntl_setfl(file, flags)?)
}

/// Turns `O_DIRECT` on and returns the alignment that it needs, which must divide every one of `bounds`.
/// Otherwise leaves it off and says why. Never writes.
///
/// An alignment that is `in_use` is kept, although XFS asks for more once a file has had a reflink.
pub(crate) fn enable(
    file: &File,
    location: Option<&Location>,
    bounds: &[u64],
    in_use: Option<u32>,
) -> Result<u32, String> {
    set_flag(file, OFlags::DIRECT, true).map_err(|_| REFUSED.to_owned())?;
    let outcome = match in_use.or_else(|| alignment(file, location)) {
        None => Err(REFUSED.to_owned()),
        Some(needed) if needed > MAX_ALIGNMENT => Err(format!("O_DIRECT needs {needed}-byte sectors there")),
        Some(needed) if bounds.iter().any(|bound| bound % u64::from(needed) != 0) => {
            Err(format!("what is served of it is not whole {needed}-byte sectors of its disk"))
        }
        Some(needed) => Ok(needed),
    };
    if outcome.is_err() {
        // Clearing a flag that could be set does not fail.
        let _ = set_flag(file, OFlags::DIRECT, false);
    }
    outcome
}

const REFUSED: &str = "its filesystem refuses O_DIRECT";

fn alignment(file: &File, location: Option<&Location>) -> Option<u32> {
    if let Ok(found) = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        && found.stx_mask & StatxFlags::DIOALIGN.bits() != 0
    {
        let needed = found.stx_dio_offset_align.max(found.stx_dio_mem_align).max(MIN_ALIGNMENT);
        return (found.stx_dio_offset_align != 0).then_some(needed);
    }
    // Kernels before 6.1 and many filesystems do not say. A misaligned read of a hole can succeed, so
    // the devices' sector size is the floor, and where it is hidden behind an overlay, assume the worst.
    let hidden = |location: &Location| location.filesystem.as_ref().is_some_and(|fs| fs.kind == "overlay");
    let floor =
        match location.map(|found| (found.devices.iter().map(|d| d.sector_bytes).max(), hidden(found))) {
            Some((Some(sector_bytes), _)) => sector_bytes,
            Some((None, false)) => MIN_ALIGNMENT,
            _ => MAX_ALIGNMENT,
        };
    if floor > MAX_ALIGNMENT {
        return Some(floor);
    }
    [floor, MAX_ALIGNMENT].into_iter().find(|&candidate| takes_reads_of(file, candidate as usize))
}

fn takes_reads_of(file: &File, bytes: usize) -> bool {
    #[repr(align(8192))]
    struct Aligned([u8; 2 * MAX_ALIGNMENT as usize]);

    // The buffer is aligned to `bytes` and no better. Any other error is the disk's, for clients to see.
    let mut buffer = Aligned([0; 2 * MAX_ALIGNMENT as usize]);
    !file.read_at(&mut buffer.0[bytes..2 * bytes], 0).is_err_and(|e| e.raw_os_error() == Some(libc::EINVAL))
}
