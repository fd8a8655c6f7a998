//! Each active node's share of the disk, from weights and priorities.

use alloc::boxed::Box;
use alloc::vec::Vec;

use crate::floor::Floor;
use crate::latency::Record;
use crate::tenant::Usage;
use crate::tree::{ROOT, Tree};
use crate::{GroupSettings, Priority};

/// A class below a busy one keeps this part of its weight's share: twice the 1% that is promised.
const LOWER_CLASS: f64 = 0.02;
/// No share is smaller, however deep the tree.
const LEAST_SHARE: f64 = 1e-9;

/// What the tenants at and below a node did between two reviews.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Activity {
    pub usage: Usage,
    pub wants: [bool; 2],
    /// On which sides one of them is waiting now.
    pub waiting: [bool; 2],
    pub hungry: bool,
    /// One of them wants more, and no cap at or below the node is the cause.
    pub short: bool,
    /// One of them is hungry with enough to fill the disk.
    pub fills_disk: bool,
    /// Not all of them are content.
    pub heavy: bool,
}

/// A node's settings and how it is doing: all that the path of a request does not need.
#[derive(Debug, Default)]
pub(crate) struct Standing {
    pub settings: GroupSettings,
    pub children: usize,
    pub active: bool,
    pub share: f64,
    /// What its share would be without priorities.
    pub weight_share: f64,
    pub activity: Activity,
    pub floor: Option<Box<Floor>>,
    pub record: Option<Box<Record>>,
    /// Recent means, for status: its speed over its solo speed, and the part of the time it was hungry.
    pub progress: f64,
    pub hunger: f64,
    /// Its solo time a second, lately.
    pub use_part: f64,
    pub last_waited: Option<u64>,
    /// Of its active children, by class: their weights, and whether any is heavy.
    classes: [(f64, bool); 3],
}

#[derive(Debug)]
pub(crate) struct Shares {
    /// By node.
    pub standings: Vec<Standing>,
    /// Parents come before their children.
    pub active: Vec<usize>,
}

fn class(priority: Priority) -> usize {
    priority as usize
}

impl Shares {
    pub fn new() -> Self {
        Self {
            standings: alloc::vec![Standing { share: 1.0, weight_share: 1.0, ..Standing::default() }],
            active: Vec::new(),
        }
    }

    pub fn reset(&mut self, index: usize) {
        self.standings.resize_with(self.standings.len().max(index + 1), Standing::default);
        self.standings[index] = Standing::default();
    }

    /// Makes a leaf and the nodes above it active, each with a share to go on with.
    pub fn activate(&mut self, tree: &mut Tree, leaf: usize) {
        let first = self.active.len();
        self.active.extend(tree.path(leaf).take_while(|&index| !self.standings[index].active));
        self.active[first..].reverse();
        for &index in &self.active[first..] {
            let above = &self.standings[tree.nodes[index].parent];
            let (siblings, whole) = (above.classes.iter().map(|class| class.0).sum::<f64>(), above.share);
            let standing = &mut self.standings[index];
            let weight = f64::from(standing.settings.weight);
            standing.share = (whole * weight / (weight + siblings)).max(LEAST_SHARE);
            standing.weight_share = standing.share;
            (standing.active, standing.classes) = (true, Default::default());
            (standing.progress, standing.hunger) = (standing.share, 0.0);
            standing.activity = Activity::default();
            tree.admit(index, standing.share);
        }
    }

    /// Keeps active only these leaves and the nodes above them.
    pub fn keep(&mut self, tree: &Tree, leaves: impl Iterator<Item = usize>) {
        self.active.iter().for_each(|&index| self.standings[index].active = false);
        for leaf in leaves {
            for index in tree.path(leaf) {
                if core::mem::replace(&mut self.standings[index].active, true) {
                    break;
                }
            }
        }
        self.active.retain(|&index| self.standings[index].active);
    }

    pub fn divide(&mut self, now: u64, tree: &mut Tree) {
        self.standings[ROOT].classes = Default::default();
        for &index in &self.active {
            let standing = &mut self.standings[index];
            standing.classes = Default::default();
            let (settings, heavy) = (&standing.settings, standing.activity.heavy);
            let (weight, class) = (f64::from(settings.weight), class(settings.priority));
            let sums = &mut self.standings[tree.nodes[index].parent].classes[class];
            *sums = (sums.0 + weight, sums.1 || heavy);
        }
        for &index in &self.active {
            let (above, settings) =
                (&self.standings[tree.nodes[index].parent], &self.standings[index].settings);
            let part = class_parts(&above.classes)[class(settings.priority)];
            let among_equals = f64::from(settings.weight) / above.classes[class(settings.priority)].0;
            let share = (above.share * part * among_equals).max(LEAST_SHARE);
            let weights: f64 = above.classes.iter().map(|class| class.0).sum();
            self.standings[index].weight_share = above.weight_share * f64::from(settings.weight) / weights;
            self.standings[index].share = share;
            tree.set_share(now, index, share);
        }
    }
}

/// How a parent's share is divided among the classes of its children.
///
/// The highest class with a heavy member takes nearly all. A class above it wants little, so it is
/// given as much and takes nothing from the rest. The parts then add up to more than 1.
fn class_parts(classes: &[(f64, bool); 3]) -> [f64; 3] {
    let total: f64 = classes.iter().map(|class| class.0).sum();
    let top = classes.iter().position(|class| class.1).or(classes.iter().rposition(|class| class.0 > 0.0));
    let top = top.unwrap_or(0);
    let lower = |class: usize| LOWER_CLASS * classes[class].0 / total;
    let rest = 1.0 - (top + 1..3).map(lower).sum::<f64>();
    [0, 1, 2].map(|class| if class > top { lower(class) } else { rest })
}
