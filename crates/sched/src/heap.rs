//! A priority queue of groups in which any member can be moved or removed in O(log n).

use alloc::vec::Vec;

const ABSENT: u32 = u32::MAX;

/// Where each group sits in its heap. Heaps with no member in common may share one.
#[derive(Debug, Default)]
pub(crate) struct Places(Vec<u32>);

impl Places {
    pub fn make_room(&mut self, groups: usize) {
        self.0.resize(groups.max(self.0.len()), ABSENT);
    }
}

/// Smallest key first.
#[derive(Debug, Default)]
pub(crate) struct Heap {
    entries: Vec<(u64, u32)>,
}

impl Heap {
    #[inline]
    pub fn first(&self) -> Option<(u64, usize)> {
        self.entries.first().map(|&(key, group)| (key, group as usize))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Inserts or moves `group`, or removes it if `key` is `None`.
    #[inline]
    pub fn set(&mut self, places: &mut Places, group: usize, key: Option<u64>) {
        match (places.0[group], key) {
            (ABSENT, None) => {}
            (ABSENT, Some(key)) => {
                self.entries.push((key, group as u32));
                self.settle(places, self.entries.len() - 1, (key, group as u32));
            }
            (place, Some(key)) => self.settle(places, place as usize, (key, group as u32)),
            (place, None) => {
                places.0[group] = ABSENT;
                if let Some(last) = self.entries.pop().filter(|last| last.1 != group as u32) {
                    self.settle(places, place as usize, last);
                }
            }
        }
    }

    /// Fills the hole at `place` with `entry`, moving it up or down as far as its key asks.
    fn settle(&mut self, places: &mut Places, mut place: usize, entry: (u64, u32)) {
        let entries = &mut self.entries[..];
        while place > 0 && entries[(place - 1) / 2].0 > entry.0 {
            entries[place] = entries[(place - 1) / 2];
            places.0[entries[place].1 as usize] = place as u32;
            place = (place - 1) / 2;
        }
        while 2 * place + 1 < entries.len() {
            let left = 2 * place + 1;
            let right = (left + 1).min(entries.len() - 1);
            let child = if entries[right].0 < entries[left].0 { right } else { left };
            if entries[child].0 >= entry.0 {
                break;
            }
            entries[place] = entries[child];
            places.0[entries[place].1 as usize] = place as u32;
            place = child;
        }
        entries[place] = entry;
        places.0[entry.1 as usize] = place as u32;
    }
}
