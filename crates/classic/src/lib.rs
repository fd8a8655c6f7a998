//! Internal to iofair: the classic I/O schedulers, for `bench` and `sim` to compare with.
//!
//! Each is a compact model of the published algorithm with Linux's default times. None merges requests,
//! and where Linux keeps a queue for each process, these keep one for each group.
#![forbid(unsafe_code)]

mod anticipatory;
mod bfq;
mod cfq;
mod deadline;
mod discipline;
mod elevator;
mod fifo;
mod frame;
mod habits;
mod kyber;
mod low_limit;
mod tree;

use iofair_sched::{GroupId, Schedule};

use crate::frame::Frame;

/// A classic scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Classic {
    None,
    Deadline,
    Anticipatory,
    Cfq,
    Kyber,
    Bfq,
    Bfq2018,
    LowLimit,
}

impl Classic {
    pub const ALL: [Self; 8] = [
        Self::None,
        Self::Deadline,
        Self::Anticipatory,
        Self::Cfq,
        Self::Kyber,
        Self::Bfq,
        Self::Bfq2018,
        Self::LowLimit,
    ];

    /// What users call it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Deadline => "deadline",
            Self::Anticipatory => "anticipatory",
            Self::Cfq => "cfq",
            Self::Kyber => "kyber",
            Self::Bfq => "bfq",
            Self::Bfq2018 => "bfq-2018",
            Self::LowLimit => "low-limit",
        }
    }

    /// The policy keys that it acts on.
    pub const fn honours(self) -> &'static [&'static str] {
        match self {
            Self::None | Self::Anticipatory | Self::Kyber => &[],
            Self::Deadline => &["priority"],
            Self::Cfq | Self::Bfq | Self::Bfq2018 => &["weight", "priority"],
            Self::LowLimit => &["min", "read-min", "write-min"],
        }
    }

    /// A new scheduler for a disk that takes `queue_depth` commands at once.
    ///
    /// Requests can be reordered only while they wait for room in that queue. `writing_back` are the groups
    /// whose writes stand for the page cache's.
    pub fn build(self, queue_depth: usize, writing_back: &[GroupId]) -> Box<dyn Schedule> {
        let depth = queue_depth.max(1);
        match self {
            Self::None => Box::new(Frame::new(fifo::Fifo::default(), usize::MAX)),
            Self::Deadline => Box::new(Frame::new(deadline::Deadline::default(), depth)),
            Self::Anticipatory => Box::new(Frame::new(anticipatory::Anticipatory::default(), depth)),
            Self::Cfq => Box::new(Frame::new(cfq::Cfq::default(), depth)),
            Self::Kyber => Box::new(Frame::new(kyber::Kyber::default(), depth)),
            Self::Bfq => Box::new(Frame::new(bfq::Bfq::new(true), depth)),
            Self::Bfq2018 => Box::new(Frame::new(bfq::Bfq::new(false), depth)),
            Self::LowLimit => Box::new(Frame::new(low_limit::LowLimit::new(writing_back), usize::MAX)),
        }
    }
}
