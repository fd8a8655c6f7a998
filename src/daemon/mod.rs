//! The daemon's processes. The supervisor starts the others, each through a hidden command.
//!
//! A thread that is stuck on a disk makes its whole process unkillable, so each disk has a process.
//!
//! | Process | Does |
//! |---|---|
//! | `serve`, the supervisor | The policy, the sockets, metrics, NBD handshakes and TLS. It touches no image. |
//! | `worker` | One disk's images, scheduler, caches and clients |
//! | `agent`, and its `hold` | Cgroups, if the policy names any. It sees no client's bytes. |
//! | `files` | One request to a user's filesystem, which could hang. It is killed if it is late. |
//! | `inspect` | Looks at a policy's paths, with a thread for each mount, and ends |
//!
//! Disks share a worker if their volumes lock the same file, or one has the backing files of another. The kernel kills
//! the workers when the supervisor is gone, and the agent then restores the kernel's settings and ends. What was
//! learned of a disk is saved by `files`, since a worker that was stuck on the state folder would keep its images locked.
//!
//! In a restart, each worker gets a successor once its disk has finished the commands that it held when asked. The old
//! worker then gives the disk no more, and carries on if that is silent for 1 s. Otherwise it sends its files, caches
//! and connections, with all unanswered requests, and ends when the successor has them. New clients wait in the
//! supervisor until it is known which of the two serves.

pub mod agent;
pub mod files;
pub mod hold;
pub mod inspect;
pub mod privileges;
pub mod process;
pub mod supervisor;
pub mod worker;
