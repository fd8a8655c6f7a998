//! A range of a file or device, served as it is.

use std::ops::Range;

use futures::future::LocalBoxFuture;

use super::{Backing, FileRoute, Io, TaskResult, Work};
use crate::request::Kind;

pub(super) struct Raw(pub FileRoute);

impl Backing for Raw {
    fn locate(&self, _: Kind, range: Range<u64>) -> Option<(usize, u64)> {
        Some((0, range.start))
    }

    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, TaskResult> {
        Box::pin(io.run(&self.0, work))
    }
}
