//! The part of its speed alone that the groups' settings offer each tenant.

use std::collections::BTreeMap;

use iofair_sched::GroupSettings;

use super::bound::Bound;
use super::tenant::Tenant;
use crate::plan::Plan;
use crate::record::{Record, Tally};

/// What is left of a share under a sibling of higher priority, and beside another's latency target.
const LEFT_BY_PRIORITY: f64 = 0.01;
const LEFT_BY_LATENCY: f64 = 0.25;

/// Parts of a tenant's speed alone.
#[derive(Clone, Copy, Default)]
pub struct Owed {
    pub by_weight: f64,
    /// With its floors.
    pub in_all: f64,
}

/// What a tenant's groups say about it, before the other tenants' floors are taken into account.
struct Terms {
    busy: f64,
    share: f64,
    /// The part of the share that others' priorities and latency targets leave.
    left: f64,
    cap: f64,
    floor: f64,
}

/// Each tenant's share, averaged over the time in which it was counted, as others come and go.
pub fn mean_shares(plan: &Plan, tenants: &[Tenant], record: &Record) -> Vec<Owed> {
    let tallies =
        |tenant: &Tenant| tenant.jobs.iter().filter_map(|&job| record.tally(job)).collect::<Vec<_>>();
    let tallies: Vec<Vec<&Tally>> = tenants.iter().map(tallies).collect();
    let edges = |tally: &&Tally| [tally.began.unwrap_or(0), tally.window.start, tally.window.end];
    let mut moments: Vec<u64> = tallies.iter().flatten().flat_map(edges).collect();
    moments.sort_unstable();
    moments.dedup();
    let mut means = vec![Owed::default(); tenants.len()];
    let counted: Vec<f64> = tenants.iter().map(|tenant| record.seconds(tenant.jobs)).collect();
    let busy: Vec<f64> =
        tallies.iter().map(|all| all.iter().map(|it| it.busy).sum::<f64>().min(1.0)).collect();
    for pair in moments.windows(2) {
        let is_active =
            |tally: &&Tally| tally.began.is_some_and(|at| (at..tally.window.end).contains(&pair[0]));
        let active: Vec<usize> = (0..tallies.len()).filter(|&at| tallies[at].iter().any(is_active)).collect();
        let seconds = (pair[1] - pair[0]) as f64 / 1e9;
        for (&tenant, owed) in
            active.iter().zip(shares(plan, active.iter().map(|&at| (&tenants[at], busy[at]))))
        {
            if tallies[tenant].iter().any(|tally| tally.window.contains(&pair[0])) {
                means[tenant].by_weight += owed.by_weight * seconds / counted[tenant];
                means[tenant].in_all += owed.in_all * seconds / counted[tenant];
            }
        }
    }
    means
}

/// What each of these tenants is owed while just they are active. Each comes with the part of the time in which it
/// is busy, and takes from the others only for that part.
fn shares<'a>(plan: &Plan, active: impl Iterator<Item = (&'a Tenant<'a>, f64)> + Clone) -> Vec<Owed> {
    // A node is a group, or `None` under a group for that group's own requests.
    let default = GroupSettings::default();
    let settings = |node: Option<usize>| node.map_or(&default, |group| &plan.groups[group].settings);
    let path = |tenant: &Tenant| {
        let above = plan.lineage(tenant.group).map(|group| (plan.groups[group].parent, Some(group)));
        [(Some(tenant.group), None)].into_iter().chain(above).collect::<Vec<_>>()
    };
    let mut nodes = BTreeMap::new();
    for (tenant, busy) in active.clone() {
        for node in path(tenant) {
            let sum: &mut f64 = nodes.entry(node).or_default();
            *sum = (*sum + busy).min(1.0);
        }
    }
    let mut families = BTreeMap::new();
    for (&(parent, node), busy) in &nodes {
        let (weights, first) = families.entry(parent).or_insert((0.0, settings(node).priority));
        (*weights, *first) =
            (*weights + f64::from(settings(node).weight) * busy, settings(node).priority.min(*first));
    }
    let targets = nodes.keys().filter(|(_, node)| settings(*node).latency.is_some()).count();

    let terms = active.map(|(tenant, busy)| {
        let (mut share, mut cap, mut floor, mut outranked, mut own_targets) = (1.0, f64::MAX, 0.0, false, 0);
        for (parent, node) in path(tenant) {
            let (settings, (weights, first)) = (settings(node), families[&parent]);
            // So far `share` is the tenant's part of this node, and so of its caps and floors.
            let parts = |bounds: Vec<Bound>| {
                bounds.into_iter().filter_map(|bound| Some(part_at(&bound, tenant)? * share))
            };
            cap = parts(Bound::all(&settings.max))
                .chain(parts(Bound::of_burst_max(settings)))
                .fold(cap, f64::min);
            floor = parts(Bound::all(&settings.min)).fold(floor, f64::max);
            outranked |= first < settings.priority;
            own_targets += usize::from(settings.latency.is_some());
            let weight = f64::from(settings.weight);
            share *= weight / (weights + weight * (1.0 - nodes[&(parent, node)]));
        }
        let yields = if targets > own_targets { LEFT_BY_LATENCY } else { 1.0 };
        let left = if outranked { LEFT_BY_PRIORITY } else { yields };
        Terms { busy, share, left, cap, floor: floor.min(cap).min(1.0) }
    });
    divide(&terms.collect::<Vec<_>>())
}

/// The part of its speed alone at which a tenant reaches a bound. `None` if it does nothing of the kind.
fn part_at(bound: &Bound, tenant: &Tenant) -> Option<f64> {
    let alone = tenant.alone.rate(|tally| bound.count(tally));
    (alone > 0.0).then(|| bound.per_second / alone)
}

/// Floors that exceed their owners' shares come out of the others'.
fn divide(tenants: &[Terms]) -> Vec<Owed> {
    let large = || tenants.iter().filter(|terms| terms.floor > terms.share);
    let (floors, shares): (f64, f64) = (
        large().map(|terms| terms.floor * terms.busy).sum(),
        large().map(|terms| terms.share * terms.busy).sum(),
    );
    let left = ((1.0 - floors) / (1.0 - shares).max(f64::EPSILON)).min(1.0);
    let owed = |terms: &Terms| {
        let unfloored = terms.share * (left * terms.left).max(LEFT_BY_PRIORITY);
        let in_all = unfloored.min(terms.cap).max(terms.floor);
        Owed { by_weight: in_all.min(terms.share), in_all }
    };
    tenants.iter().map(owed).collect()
}
