//! A priority queue in which any member can be moved or removed in O(log n).

use alloc::vec::Vec;

const ABSENT: u32 = u32::MAX;

/// Where each member sits in its heap. Heaps with no member in common may share one.
#[derive(Debug, Default)]
pub(crate) struct Places(Vec<u32>);

impl Places {
    pub fn make_room(&mut self, members: usize) {
        self.0.resize(members.max(self.0.len()), ABSENT);
    }
}

/// Smallest key first, and of equal keys the smallest member.
#[derive(Debug, Default)]
pub(crate) struct Heap<K> {
    entries: Vec<(K, u32)>,
}

impl<K: Copy + PartialOrd> Heap<K> {
    #[inline]
    pub fn first(&self) -> Option<(K, usize)> {
        self.entries.first().map(|&(key, member)| (key, member as usize))
    }

    /// Inserts or moves `member`, or removes it if `key` is `None`.
    #[inline]
    pub fn set(&mut self, places: &mut Places, member: usize, key: Option<K>) {
        match (places.0[member], key) {
            (ABSENT, None) => {}
            (ABSENT, Some(key)) => {
                self.entries.push((key, member as u32));
                self.settle(places, self.entries.len() - 1, (key, member as u32));
            }
            (place, Some(key)) => self.settle(places, place as usize, (key, member as u32)),
            (place, None) => {
                places.0[member] = ABSENT;
                if let Some(last) = self.entries.pop().filter(|last| last.1 != member as u32) {
                    self.settle(places, place as usize, last);
                }
            }
        }
    }

    /// Fills the hole at `place` with `entry`, moving it up or down as far as its key asks.
    fn settle(&mut self, places: &mut Places, mut place: usize, entry: (K, u32)) {
        let entries = &mut self.entries[..];
        while place > 0 && entries[(place - 1) / 2] > entry {
            entries[place] = entries[(place - 1) / 2];
            places.0[entries[place].1 as usize] = place as u32;
            place = (place - 1) / 2;
        }
        while 2 * place + 1 < entries.len() {
            let left = 2 * place + 1;
            let right = (left + 1).min(entries.len() - 1);
            let child = if entries[right] < entries[left] { right } else { left };
            if entries[child] >= entry {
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
