//! The daemon's processes. The supervisor starts the others, each through a hidden command.

pub mod agent;
pub mod files;
pub mod hold;
pub mod inspect;
pub mod privileges;
mod process;
pub mod supervisor;
pub mod worker;
