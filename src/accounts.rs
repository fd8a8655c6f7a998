//! The machine's Unix groups, from whichever name service it uses.

use std::ffi::CString;
use std::mem::MaybeUninit;

use rustix::process::{getegid, geteuid, getgroups};

/// An entry lists the group's members, so that of a large group needs much room.
const LARGEST_ENTRY_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnixGroup {
    /// As it was typed.
    pub name: String,
    pub id: u32,
}

impl UnixGroup {
    /// By name, or else by number, as `chgrp` does.
    pub fn find(name: &str) -> Option<Self> {
        // The highest number means "unchanged" to the kernel.
        let id = look_up(name).or_else(|| name.parse().ok()).filter(|id| *id != u32::MAX)?;
        Some(Self { name: name.to_owned(), id })
    }

    /// Whether this process may give its files to the group.
    pub fn is_ours(&self) -> bool {
        let mut ours = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
        geteuid().is_root() || ours.any(|group| group.as_raw() == self.id)
    }
}

fn look_up(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    let mut room = vec![0; 4096];
    loop {
        let (mut entry, mut found) = (MaybeUninit::<libc::group>::uninit(), std::ptr::null_mut());
        // SAFETY: every pointer is to a local that outlives the call, and `room` has the length given.
        let status = unsafe {
            libc::getgrnam_r(name.as_ptr(), entry.as_mut_ptr(), room.as_mut_ptr(), room.len(), &mut found)
        };
        if status != libc::ERANGE || room.len() >= LARGEST_ENTRY_BYTES {
            // SAFETY: `found` is null, or points at `entry`, which the call filled and this frame owns.
            return unsafe { found.as_ref() }.map(|group| group.gr_gid);
        }
        room.resize(room.len() * 4, 0);
    }
}
