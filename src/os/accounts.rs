//! The machine's Unix users and groups, from whichever name service it uses.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;

use rustix::process::{getegid, geteuid, getgroups};
use serde::{Deserialize, Serialize};

/// An entry lists the group's members, so that of a large group needs much room.
const LARGEST_ENTRY_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnixGroup {
    /// As it was typed.
    pub name: String,
    pub id: u32,
}

impl UnixGroup {
    pub fn find(name: &str) -> Option<Self> {
        let id = look_up(name, libc::getgrnam_r, |group| group.gr_gid)?;
        Some(Self { name: name.to_owned(), id })
    }

    /// Whether this process may give its files to the group.
    pub fn is_ours(&self) -> bool {
        let mut ours = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
        geteuid().is_root() || ours.any(|group| group.as_raw() == self.id)
    }
}

/// A user's number, by name or else as typed.
pub fn find_user(name: &str) -> Option<u32> {
    look_up(name, libc::getpwnam_r, |user| user.pw_uid)
}

type Finder<T> = unsafe extern "C" fn(*const c_char, *mut T, *mut c_char, usize, *mut *mut T) -> c_int;

/// By name, or else by number, as `chown` does.
fn look_up<T>(name: &str, finder: Finder<T>, id: fn(&T) -> u32) -> Option<u32> {
    let text = CString::new(name).ok()?;
    let mut room = vec![0; 4096];
    loop {
        let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: every pointer is to a local that outlives the call, and `room` has the length given.
        let status =
            unsafe { finder(text.as_ptr(), entry.as_mut_ptr(), room.as_mut_ptr(), room.len(), &mut found) };
        if status != libc::ERANGE || room.len() >= LARGEST_ENTRY_BYTES {
            // SAFETY: `found` is null, or points at `entry`, which the call filled and this frame owns.
            let named = unsafe { found.as_ref() }.map(id);
            // The highest number means "unchanged" to the kernel.
            return named.or_else(|| name.parse().ok()).filter(|id| *id != u32::MAX);
        }
        room.resize(room.len() * 4, 0);
    }
}
