//! Groups as the processes name them to each other: `a/b` is a child of `a`.

pub fn parent_name(group: &str) -> Option<&str> {
    group.rsplit_once('/').map(|(parent, _)| parent)
}

/// `a/b/c`, `a/b`, `a`.
pub fn lineage(group: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(group), |name| parent_name(name))
}
