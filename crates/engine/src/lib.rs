//! Internal to iofair.
