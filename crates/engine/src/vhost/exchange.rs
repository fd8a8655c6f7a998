//! The requests that guests have under way on one disk.

use std::ops::Index;
use std::rc::Rc;

use super::chain::Chain;
use super::memory::GuestMemory;

pub(super) struct Exchange {
    pub connection: usize,
    pub queue: u8,
    pub head: u16,
    pub status: *mut u8,
    pub read_bytes: u32,
    pub chain: Chain,
    /// Keeps the chain and the status byte mapped, whatever the VM does meanwhile.
    memory: Option<Rc<GuestMemory>>,
}

/// Unlike a slab it keeps vacant entries, so that a request needs no allocation.
#[derive(Default)]
pub(super) struct Exchanges {
    all: Vec<Exchange>,
    vacant: Vec<usize>,
}

impl Exchanges {
    /// The entry that [`occupy`](Self::occupy) will take.
    pub(super) fn vacant(&mut self) -> &mut Exchange {
        if self.vacant.is_empty() {
            self.vacant.push(self.all.len());
            let (status, chain) = (std::ptr::null_mut(), Chain::default());
            self.all.push(Exchange {
                connection: 0,
                queue: 0,
                head: 0,
                status,
                read_bytes: 0,
                chain,
                memory: None,
            });
        }
        &mut self.all[self.vacant[self.vacant.len() - 1]]
    }

    pub(super) fn occupy(&mut self, memory: &Rc<GuestMemory>) -> usize {
        let key = self.vacant.pop().expect("the entry was filled in first");
        self.all[key].memory = Some(Rc::clone(memory));
        key
    }

    pub(super) fn release(&mut self, key: usize) {
        self.all[key].memory = None;
        self.vacant.push(key);
    }
}

impl Index<usize> for Exchanges {
    type Output = Exchange;

    fn index(&self, key: usize) -> &Exchange {
        &self.all[key]
    }
}
