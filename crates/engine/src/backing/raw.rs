//! A stretch of a file or device, served as it is.

use std::ops::Range;

use futures::future::LocalBoxFuture;

use super::{Backing, Io, Route, Served, Work};
use crate::request::Kind;

pub(super) struct Raw(pub Route);

impl Backing for Raw {
    fn locate(&self, _: Kind, range: Range<u64>) -> Option<(usize, u64)> {
        Some((0, range.start))
    }

    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, Served> {
        Box::pin(io.run(&self.0, work))
    }
}
