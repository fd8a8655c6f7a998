//! Divides a disk over a tree, by floors, priorities and weights.

use alloc::vec::Vec;

use crate::Priority;
use crate::tuning::LIFELINE;

/// No share is smaller, however deep the tree.
const LEAST_SHARE: f64 = 1e-9;
const CLASSES: [Priority; 3] = [Priority::Realtime, Priority::BestEffort, Priority::Idle];

/// A node of the tree: a group, or a tenant as the leaf under its group. All parts are of one second of solo time.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// An earlier claim.
    pub parent: Option<usize>,
    pub weight: f64,
    pub priority: Priority,
    /// The part that its floors need.
    pub floor: f64,
    /// The most that it would use.
    pub appetite: f64,
}

/// What a node is given. Those who want little are still given their whole share, so shares can add up to more than 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// By weights and priorities alone.
    pub nominal: f64,
    /// With floors.
    pub due: f64,
    /// With what its relatives leave unused, too.
    pub offered: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    first_child: Option<usize>,
    next_sibling: Option<usize>,
    child_weights: f64,
    lifeline: f64,
    /// Its own, or what its children add up to.
    floor: f64,
    appetite: f64,
    beside_floors: f64,
    /// What it uses, and could, in the pass under way.
    taken: f64,
    entitled: f64,
}

/// One child in the division of its parent's part.
#[derive(Clone, Copy, Debug)]
struct Sibling {
    node: usize,
    weight: f64,
    least: f64,
    most: f64,
}

impl Sibling {
    fn at(&self, level: f64) -> f64 {
        (level * self.weight).min(self.most).max(self.least)
    }
}

/// Room for the work, kept so that dividing allocates nothing.
#[derive(Debug, Default)]
pub struct Divider {
    /// By claim, then the root.
    nodes: Vec<Node>,
    siblings: Vec<Sibling>,
    shares: Vec<Share>,
}

impl Divider {
    /// A share for each claim. `pace` is the part of the disk's speed that is in use.
    pub fn divide(&mut self, claims: &[Claim], pace: f64) -> &[Share] {
        self.gather(claims, pace);
        self.shares.clear();
        self.shares.resize(claims.len(), Share::default());
        self.pass(claims, false, false, |share| &mut share.nominal);
        self.gather_floors(claims);
        self.pass(claims, true, false, |share| &mut share.due);
        self.pass(claims, true, true, |share| &mut share.offered);
        for share in &mut self.shares {
            share.offered = share.offered.max(share.due);
            debug_assert!(share.due > 0.0 && share.offered <= 1.0);
        }
        &self.shares
    }

    fn gather(&mut self, claims: &[Claim], pace: f64) {
        let (root, nodes) = (claims.len(), &mut self.nodes);
        nodes.clear();
        nodes.resize(root + 1, Node::default());
        for (index, claim) in claims.iter().enumerate().rev() {
            let node = &mut nodes[index];
            node.appetite =
                if node.first_child.is_some() { node.appetite.min(claim.appetite) } else { claim.appetite };
            let (node, parent) = (*node, &mut nodes[claim.parent.unwrap_or(root)]);
            parent.child_weights += claim.weight;
            parent.appetite += node.appetite;
            nodes[index].next_sibling = parent.first_child.replace(index);
        }
        nodes[root].lifeline = LIFELINE / pace;
        for (index, claim) in claims.iter().enumerate() {
            let parent = nodes[claim.parent.unwrap_or(root)];
            nodes[index].lifeline = parent.lifeline * claim.weight / parent.child_weights;
        }
    }

    /// Floors come off the whole disk, so a group with one below it also asks for its other children's part of the rest.
    fn gather_floors(&mut self, claims: &[Claim]) {
        let rest = (1.0 - claims.iter().map(|claim| claim.floor).sum::<f64>()).max(0.0);
        for (index, claim) in claims.iter().enumerate().rev() {
            let Node { floor, beside_floors, .. } = self.nodes[index];
            let floor = claim.floor.max(if floor > 0.0 { floor + beside_floors } else { 0.0 });
            self.nodes[index].floor = floor;
            let parent = &mut self.nodes[claim.parent.unwrap_or(claims.len())];
            parent.floor += floor;
            parent.beside_floors += if floor > 0.0 { 0.0 } else { rest * self.shares[index].nominal };
        }
    }

    fn pass(&mut self, claims: &[Claim], has_floors: bool, lends: bool, field: fn(&mut Share) -> &mut f64) {
        let root = claims.len();
        (self.nodes[root].taken, self.nodes[root].entitled) = (1.0, 1.0);
        for parent in [root].into_iter().chain(0..root) {
            if self.nodes[parent].first_child.is_some() {
                self.split(claims, parent, has_floors, lends);
            }
        }
        for (share, node) in self.shares.iter_mut().zip(&self.nodes) {
            *field(share) = node.entitled.clamp(LEAST_SHARE, 1.0);
        }
    }

    /// Lifelines come first, then floors, which shrink in proportion, and then each class in order.
    fn split(&mut self, claims: &[Claim], parent: usize, has_floors: bool, lends: bool) {
        let Node { taken, entitled, first_child, lifeline, .. } = self.nodes[parent];
        let nodes = &self.nodes;
        let children = core::iter::successors(first_child, |&child| nodes[child].next_sibling);
        let floors: f64 = children.clone().map(|child| nodes[child].floor).sum();
        // Under a cap that binds, floors come off what the cap lets through.
        let cap = claims.get(parent).filter(|_| has_floors).map_or(f64::INFINITY, |claim| claim.appetite);
        let whole = taken.min(cap).max(LEAST_SHARE);
        let lifelines = (whole / entitled).min(1.0);
        let scale = if has_floors && floors > 0.0 {
            ((whole - lifeline * lifelines).max(0.0) / floors).min(1.0)
        } else {
            0.0
        };
        self.siblings.clear();
        self.siblings.extend(children.map(|node| Sibling {
            node,
            weight: claims[node].weight,
            least: (nodes[node].floor * scale).max(nodes[node].lifeline * lifelines),
            most: if lends { nodes[node].appetite } else { f64::INFINITY },
        }));
        self.siblings.sort_unstable_by_key(|sibling| claims[sibling.node].priority);
        let mut spare = whole - self.siblings.iter().map(|sibling| sibling.least).sum::<f64>();
        let mut rest = &self.siblings[..];
        for class in CLASSES {
            let siblings;
            (siblings, rest) =
                rest.split_at(rest.partition_point(|sibling| claims[sibling.node].priority == class));
            let least: f64 = siblings.iter().map(|sibling| sibling.least).sum();
            let weights: f64 = siblings.iter().map(|sibling| sibling.weight).sum();
            let (part, level) = (least + spare.max(0.0), level(siblings, least + spare.max(0.0), weights));
            for sibling in siblings {
                let node = &mut self.nodes[sibling.node];
                node.taken = sibling.at(level);
                let unused = if node.taken >= sibling.most { part * sibling.weight / weights } else { 0.0 };
                node.entitled = node.taken.max(unused) * entitled.max(LEAST_SHARE) / whole;
            }
            let wanted: f64 =
                siblings.iter().map(|sibling| self.nodes[sibling.node].appetite.max(sibling.least)).sum();
            spare -= wanted.min(part) - least;
        }
    }
}

/// The part for each unit of weight at which the rivals take `part` between them, or all that they want.
fn level(siblings: &[Sibling], part: f64, weights: f64) -> f64 {
    let even = part / weights;
    if siblings.iter().all(|sibling| sibling.at(even) == even * sibling.weight) {
        return even;
    }
    // No weight is below 1, so the level is not above the part.
    let (mut low, mut high) = (0.0, part);
    for _ in 0..f32::MANTISSA_DIGITS {
        let middle = (low + high) / 2.0;
        let is_over = siblings.iter().map(|sibling| sibling.at(middle)).sum::<f64>() > part;
        (low, high) = if is_over { (low, middle) } else { (middle, high) };
    }
    low
}
