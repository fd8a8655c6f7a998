//! What is known of names at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Key, Owner};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Directory {
    pub(crate) owners: BTreeMap<Key, Arc<Owner>>,
    /// Each socket, server or folder that has been asked, and why it did not answer.
    pub sources: BTreeMap<String, Option<String>>,
    /// iofair runs as a pod, and is told of the others on its node.
    pub is_node: bool,
}
