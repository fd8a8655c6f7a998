//! Properties of the parser, on a guest with two adjacent regions and a third beyond a gap.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::vhost::memory::GuestRange;

const REGION: u64 = 4096;
/// Guest addresses are offsets in the file.
const STARTS: [u64; 3] = [0, REGION, 3 * REGION];
const SIZE: u16 = 16;
/// An indirect table, unaligned, after the queue's own.
const SECOND_TABLE: u64 = 259;
const DATA: u64 = 1024;

struct Guest(File, GuestMemory);

impl Guest {
    fn new(random: &mut impl Rng) -> Self {
        let (file, mut memory) =
            (File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap()), GuestMemory::default());
        let mut bytes = vec![0; 4 * REGION as usize];
        random.fill(&mut bytes[..]);
        file.write_all_at(&bytes, 0).unwrap();
        for guest in STARTS {
            memory
                .add(GuestRange { guest, len: REGION, process: guest }, &file, guest, &Default::default())
                .unwrap();
        }
        Self(file, memory)
    }

    fn describe(&self, table: u64, index: u16, (address, len, flags, next): (u64, u32, u16, u16)) {
        let bytes =
            [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
        self.0.write_all_at(&bytes.concat(), table + u64::from(index) * DESCRIPTOR_BYTES).unwrap();
    }

    fn follow(&self, chain: &mut DescriptorChain, head: u16) -> Result<usize, Violation> {
        let table = self.1.at_process(0, u64::from(SIZE) * DESCRIPTOR_BYTES).unwrap();
        chain.follow(&table, head, &self.1).map(|status| status.address())
    }

    fn holds(&self, start: usize, len: usize) -> bool {
        let mut regions = STARTS.iter().map(|&guest| self.1.at_guest(guest).unwrap().address());
        regions.any(|region| start >= region && start + len <= region + REGION as usize)
    }
}

#[test]
fn a_well_formed_chain_gives_exactly_its_bytes() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let (guest, mut chain) = (Guest::new(&mut random), DescriptorChain::default());
    for _ in 0..1000 {
        let count = random.random_range(1..usize::from(SIZE));
        let (readable, direct) = (random.random_range(0..count), random.random_range(0..=count));
        let mut indexes: Vec<u16> = (0..SIZE).collect();
        indexes.shuffle(&mut random);
        let (mut expected, mut readable_bytes, mut status) = (Vec::new(), 0, 0);
        for position in 0..count {
            let address = random.random_range(DATA..2 * REGION);
            let len = random.random_range(u64::from(position == count - 1)..=2 * REGION - address);
            let flags =
                if position < readable { 0 } else { WRITABLE } | if position < count - 1 { NEXT } else { 0 };
            match position.checked_sub(direct).map(|index| index as u16) {
                None => {
                    guest.describe(0, indexes[position], (address, len as u32, flags, indexes[position + 1]))
                }
                Some(index) => guest.describe(SECOND_TABLE, index, (address, len as u32, flags, index + 1)),
            }
            let mut bytes = vec![0; len as usize];
            guest.0.read_exact_at(&mut bytes, address).unwrap();
            expected.extend(bytes);
            readable_bytes += if position < readable { len } else { 0 };
            status = address + len - 1;
        }
        guest.describe(0, indexes[direct], (SECOND_TABLE, 16 * (count - direct) as u32, INDIRECT, 0));

        assert_eq!(
            guest.follow(&mut chain, indexes[0]).unwrap(),
            guest.1.at_guest(status).unwrap().address()
        );
        let totals = (readable_bytes, expected.len() as u64 - readable_bytes, false);
        assert_eq!((chain.readable_bytes, chain.writable_bytes, chain.is_outside_memory), totals);
        let skip = random.random_range(0..expected.len());
        let mut copied = vec![0; random.random_range(0..=expected.len() - skip)];
        chain.narrow(skip as u64, copied.len() as u64);
        chain.for_parts(0, usize::MAX, |part, done| part.read(0, &mut copied[done..][..part.len()]));
        assert!(copied == expected[skip..][..copied.len()]);
    }
}

#[test]
fn no_table_leads_outside_the_guests_memory() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let (guest, mut chain) = (Guest::new(&mut random), DescriptorChain::default());
    let edges = [0, SECOND_TABLE, REGION, 2 * REGION, 3 * REGION, 4 * REGION, 1 << 63];
    let lens = [0, 1, 16, 17, 256, 4096, 4097, 8192, u32::MAX - 15, u32::MAX];
    let (mut accepted, mut strayed, mut refused) = (0, 0, 0);
    for _ in 0..20_000 {
        let address =
            edges.choose(&mut random).unwrap().wrapping_sub(*[0, 0, 1, 15, 16].choose(&mut random).unwrap());
        let descriptor = (
            address,
            *lens.choose(&mut random).unwrap(),
            random.random_range(0..6),
            random.random_range(0..=SIZE),
        );
        guest.describe(
            *[0, SECOND_TABLE].choose(&mut random).unwrap(),
            random.random_range(0..SIZE),
            descriptor,
        );
        let Ok(status) = guest.follow(&mut chain, random.random_range(0..=SIZE)) else {
            refused += 1;
            continue;
        };
        assert!(guest.holds(status, 1) && chain.segments.len() <= MAX_SEGMENTS);
        assert!(chain.segments.iter().all(|segment| guest.holds(segment.address(), segment.len())));
        let total: usize = chain.segments.iter().map(Span::len).sum();
        assert_eq!(total as u64 != chain.readable_bytes + chain.writable_bytes, chain.is_outside_memory);
        *if chain.is_outside_memory { &mut strayed } else { &mut accepted } += 1;
    }
    assert!(accepted.min(strayed).min(refused) > 200, "{accepted} {strayed} {refused}");
}
