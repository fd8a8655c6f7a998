//! A priority queue in which any member can be moved or removed in O(log n).

use alloc::vec::Vec;
use core::marker::PhantomData;

use crate::units::Ranked;

const ABSENT: u32 = u32::MAX;

/// Where each member sits in its heap. Heaps with no member in common may share one.
#[derive(Debug, Default)]
pub(crate) struct Places(Vec<u32>);

/// Smallest key first, and of equal keys the smallest member.
#[derive(Debug, Default)]
pub(crate) struct Heap<K> {
    /// A key's rank and then a member, so that one comparison orders two.
    entries: Vec<u128>,
    keys: PhantomData<K>,
}

impl<K: Ranked> Heap<K> {
    pub fn first(&self) -> Option<(K, usize)> {
        self.entries.first().map(|&entry| (K::with_rank((entry >> 64) as u64), entry as usize))
    }

    /// Inserts or moves `member`, or removes it if `key` is `None`.
    #[inline(always)]
    pub fn set(&mut self, places: &mut Places, member: usize, key: Option<K>) {
        if member >= places.0.len() {
            places.0.resize(member + 1, ABSENT);
        }
        match (places.0[member], key.map(|key| u128::from(key.rank()) << 64 | member as u128)) {
            (ABSENT, None) => {}
            (ABSENT, Some(entry)) => {
                self.entries.push(entry);
                self.settle(places, self.entries.len() - 1, entry);
            }
            (place, Some(entry)) if self.entries[place as usize] == entry => {}
            (place, Some(entry)) => self.settle(places, place as usize, entry),
            (place, None) => {
                places.0[member] = ABSENT;
                if let Some(last) = self.entries.pop().filter(|&last| last as usize != member) {
                    self.settle(places, place as usize, last);
                }
            }
        }
    }

    /// Fills the hole at `place` with `entry`, moving it up or down as far as its key asks.
    fn settle(&mut self, places: &mut Places, mut place: usize, entry: u128) {
        let entries = &mut self.entries[..];
        while place > 0 && entries[(place - 1) / 2] > entry {
            entries[place] = entries[(place - 1) / 2];
            places.0[entries[place] as usize] = place as u32;
            place = (place - 1) / 2;
        }
        while 2 * place + 1 < entries.len() {
            let left = 2 * place + 1;
            let child = left + usize::from(entries[(left + 1).min(entries.len() - 1)] < entries[left]);
            if entries[child] >= entry {
                break;
            }
            entries[place] = entries[child];
            places.0[entries[place] as usize] = place as u32;
            place = child;
        }
        entries[place] = entry;
        places.0[entry as usize] = place as u32;
    }
}
