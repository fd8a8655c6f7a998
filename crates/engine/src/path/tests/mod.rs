//! The data path and its caches on a modelled disk, in virtual time.

mod caching;
mod chains;
mod clearing;
mod disk;
mod durability;
mod ledger;
mod rig;
mod snapshots;
