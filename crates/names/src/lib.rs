//! Internal to iofair: finds the unit, container, VM or pod that a cgroup belongs to.
//!
//! A [`Place`] is what a cgroup's path tells. For all but units that is only a [`Key`], whose name [`Names`] looks up
//! on threads of its own and enters in a [`Directory`]. A [`Selector`] picks among the [`Owner`]s that result.

mod containers;
mod directory;
mod http;
mod key;
mod names;
mod owner;
mod place;
mod pods;
mod selector;
mod shared;
mod source;
mod vms;

pub use containers::sockets_from_environment;
pub use directory::Directory;
pub use key::Key;
pub use names::{Names, Sources};
pub use owner::{Kind, Owner};
pub use place::Place;
pub use selector::{Exactness, Selector, SelectorKey, literal};
