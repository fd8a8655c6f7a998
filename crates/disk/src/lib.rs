//! Internal to iofair: finds the disk under a path, and opens and locks images.

mod image;

pub use image::{Image, Medium};
