//! What users type. Each command has a module with `Args` and `run`.

pub mod advise;
pub mod bench;
pub mod check;
pub mod init;
pub mod manual;
pub mod reload;
pub mod restart;
pub mod restore;
pub mod run;
pub mod serve;
pub mod set;
pub mod sim;
pub mod stat;
pub mod top;
pub mod trace;
pub mod volume;
