//! May it go now: caps, window and pace.

mod bucket;
mod caps;
mod window;

pub(crate) use self::caps::Caps;
pub(crate) use self::window::{Room, Window};
