//! Who may hold how many of a disk's buffer pages.
//!
//! A throttled or stalled client keeps what it has taken for as long as it likes, so nothing may depend
//! on its giving any back. The pages are therefore in three parts:
//!
//! - three eighths are divided among the volumes, for each alone;
//! - three eighths are lent out, and a volume may borrow only as much as it leaves for the others;
//! - a quarter backs a small floor for each connection, which holds even when its volume has no room.
//!
//! Within a volume's room, a connection leaves twice what it takes.

use super::PAGE;

const LARGEST_FLOOR_PAGES: usize = (256 << 10) / PAGE;

/// A connection, for the purpose of counting.
#[derive(Clone, Copy)]
pub(crate) struct Holder {
    pub volume: usize,
    pub pages: usize,
}

#[derive(Default)]
pub(crate) struct Budget {
    total_pages: usize,
    own_pages: usize,
    lent_pages: usize,
    /// By volume.
    held_pages: Vec<usize>,
}

impl Budget {
    pub(crate) fn resize(&mut self, total_pages: usize, volumes: usize) {
        self.total_pages = total_pages;
        self.own_pages = self.lendable_pages() / volumes.max(1);
        self.lent_pages = self.held_pages.iter().map(|&held| self.borrowed(held)).sum();
    }

    pub(crate) fn total_pages(&self) -> usize {
        self.total_pages
    }

    /// How many more pages a connection may take. One that holds nothing may always take a page.
    pub(crate) fn allowance(&self, holder: Holder, connections: usize) -> usize {
        let held = self.held_pages.get(holder.volume).copied().unwrap_or(0);
        let loan = self.lendable_pages().saturating_sub(self.lent_pages + self.borrowed(held)) / 2;
        let room = self.own_pages.saturating_sub(held) + loan;
        // Early connections keep their larger floors, so the floors add up to about four times this part.
        let floor = (self.total_pages / 16 / connections.max(1)).clamp(1, LARGEST_FLOOR_PAGES);
        (room.saturating_sub(2 * holder.pages) / 3).max(floor.saturating_sub(holder.pages))
    }

    pub(crate) fn charge(&mut self, holder: &mut Holder, pages: usize) {
        holder.pages += pages;
        self.adjust(holder.volume, |held| held + pages);
    }

    pub(crate) fn refund(&mut self, holder: &mut Holder, pages: usize) {
        holder.pages -= pages;
        self.adjust(holder.volume, |held| held - pages);
    }

    fn adjust(&mut self, volume: usize, change: impl FnOnce(usize) -> usize) {
        if self.held_pages.len() <= volume {
            self.held_pages.resize(volume + 1, 0);
        }
        let before = self.held_pages[volume];
        let after = change(before);
        self.held_pages[volume] = after;
        self.lent_pages = self.lent_pages + self.borrowed(after) - self.borrowed(before);
    }

    fn lendable_pages(&self) -> usize {
        self.total_pages * 3 / 8
    }

    fn borrowed(&self, held: usize) -> usize {
        held.saturating_sub(self.own_pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL: usize = 36_864;

    /// A new connection takes all it can, and never gives it back.
    fn hog(budget: &mut Budget, volume: usize, connections: usize) -> usize {
        let mut holder = Holder { volume, pages: 0 };
        while budget.allowance(holder, connections) > 0 {
            budget.charge(&mut holder, 1);
        }
        holder.pages
    }

    #[test]
    fn hogs_leave_another_volume_its_part_and_stay_within_the_total() {
        let mut budget = Budget::default();
        budget.resize(TOTAL, 8);
        let hogged: usize = (0..7 * 128).map(|index| hog(&mut budget, index % 7, index + 1)).sum();
        let left = hog(&mut budget, 7, 7 * 128 + 1);
        assert!(left * PAGE >= 2 << 20, "{left} pages");
        assert!(hogged + left <= TOTAL, "{hogged} pages");
    }

    #[test]
    fn hogs_leave_a_floor_for_another_connection_to_their_volume() {
        let mut budget = Budget::default();
        budget.resize(TOTAL, 1);
        let last = (1..=64).map(|connections| hog(&mut budget, 0, connections)).last().unwrap();
        assert!(last * PAGE >= 128 << 10, "{last} pages");
    }

    #[test]
    fn one_busy_volume_among_a_thousand_borrows() {
        let mut budget = Budget::default();
        budget.resize(TOTAL, 1000);
        assert!(hog(&mut budget, 0, 1000) * PAGE >= 8 << 20);
    }
}
