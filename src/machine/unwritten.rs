//! A process counts a buffered write when it makes it, and its cgroup may count it again on its way to the disk.

/// The bytes that a cgroup's processes have counted, and the cgroup has not.
#[derive(Clone, Copy, Default)]
pub struct Unwritten(f64);

impl Unwritten {
    /// Of what the two have counted since the last call, the bytes that were not known before. No more can be
    /// outstanding than is `dirty` on the whole machine: the rest was deleted, or written in nobody's name.
    pub fn news(&mut self, by_tasks: f64, by_cgroup: f64, dirty: f64) -> f64 {
        let outstanding = self.0 + by_tasks - by_cgroup;
        self.0 = outstanding.max(0.0).min(dirty);
        by_tasks + (-outstanding).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown<const N: usize>(samples: [[u8; 3]; N]) -> [f64; N] {
        let mut unwritten = Unwritten::default();
        samples.map(|sample| {
            let [by_tasks, by_cgroup, dirty] = sample.map(f64::from);
            unwritten.news(by_tasks, by_cgroup, dirty)
        })
    }

    #[test]
    fn a_buffered_write_is_shown_once() {
        assert_eq!(shown([[40, 0, 40], [5, 30, 15], [0, 17, 0]]), [40.0, 5.0, 2.0]);
    }

    #[test]
    fn other_writes_are_not_taken_for_it() {
        let (direct, written_by_nobody, of_unseen_tasks) = ([8, 8, 40], [0, 0, 0], [0, 9, 0]);
        assert_eq!(shown([[40, 0, 40], direct, written_by_nobody, of_unseen_tasks]), [40.0, 8.0, 0.0, 9.0]);
    }
}
