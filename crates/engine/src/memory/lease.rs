//! A request's bytes.

use iofair_sched::Dispatch;

use super::{PAGE, Span};

/// The length of a [`Lease::Pattern`].
pub(crate) const PATTERN_BYTES: usize = Dispatch::MAX_BYTES as usize + PAGE;

/// It belongs to one request, and goes back to the front end when that has finished.
#[derive(Default)]
pub(crate) enum Lease {
    #[default]
    Nothing,
    Whole(Span),
    /// Page-aligned bytes that every part of a write repeats.
    Pattern(Span),
    /// Segments of any alignment. The list is handed back, to be used again.
    Scattered(Vec<Span>),
}

impl Lease {
    /// What makes up `len` bytes from byte `skip` on.
    pub(crate) fn runs(&self, mut skip: usize, mut len: usize) -> impl Iterator<Item = Span> {
        let spans = match self {
            Self::Nothing => &[],
            Self::Whole(span) | Self::Pattern(span) => std::slice::from_ref(span),
            Self::Scattered(spans) => &spans[..],
        };
        let (is_pattern, mut index) = (matches!(self, Self::Pattern(_)), 0);
        std::iter::from_fn(move || {
            while len > 0 {
                let span = spans.get(index)?;
                let run = if is_pattern {
                    span.part(skip % PAGE, len.min(Dispatch::MAX_BYTES as usize))
                } else if skip < span.len() {
                    index += 1;
                    span.part(std::mem::take(&mut skip), len)
                } else {
                    (index, skip) = (index + 1, skip - span.len());
                    continue;
                };
                len -= run.len();
                return Some(run);
            }
            None
        })
    }

    /// Fills `to` with its bytes from byte `skip` on. Returns false if they are lost.
    #[must_use]
    pub(crate) fn copy_out(&self, skip: usize, to: &Span) -> bool {
        let mut done = 0;
        self.runs(skip, to.len()).all(|run| {
            run.copy_to(to, done);
            done += run.len();
            !run.is_lost()
        })
    }

    /// The reverse of [`copy_out`](Self::copy_out). A guest whose memory is lost gets no answer.
    pub(crate) fn copy_in(&self, skip: usize, from: &Span) {
        let mut done = 0;
        for run in self.runs(skip, from.len()) {
            from.part(done, run.len()).copy_to(&run, 0);
            done += run.len();
        }
    }

    /// Its list, empty but with its room.
    pub(crate) fn into_list(self) -> Vec<Span> {
        let Self::Scattered(mut list) = self else { return Vec::new() };
        list.clear();
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Region;

    #[test]
    fn any_range_of_scattered_memory_is_copied_in_and_out() {
        for (skip, len) in (0..=9).flat_map(|skip| (0..=9 - skip).map(move |len| (skip, len))) {
            let [bytes, source, copied] = [12, 9, 9].map(|len| Region::anonymous(len).unwrap());
            let lease = Lease::Scattered(
                [(8, 4), (7, 0), (0, 2), (3, 3)].map(|(at, len)| bytes.part(at, len)).into(),
            );
            source.write(0, b"abcdefghi");
            lease.copy_in(skip, &source.part(0, len));
            assert!(lease.copy_out(skip, &copied.part(0, len)));
            let mut expected = [0; 12];
            for (&at, &byte) in [8, 9, 10, 11, 0, 1, 3, 4, 5][skip..][..len].iter().zip(b"abcdefghi") {
                expected[at] = byte;
            }
            assert_eq!((bytes.load(0), &copied.load::<[u8; 9]>(0)[..len]), (expected, &b"abcdefghi"[..len]));
        }
    }
}
