//! One file on its way into service, with the means to take its creation and growth back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::footprint::Identity;
use crate::lock::LockNeeds;
use crate::{Image, ImageError, Plan, chain, direct};

/// One file or device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct OpenFile {
    /// By offset, size and whether they are read-only.
    #[serde(rename = "stretches")]
    pub ranges: BTreeMap<(u64, u64, bool), Image>,
    /// The locks that it needs, on itself and on its other names.
    pub holds: BTreeMap<Identity, LockNeeds>,
}

#[derive(Debug)]
pub(crate) enum Undo {
    Remove(PathBuf),
    /// Nobody has been served the bytes that go.
    Truncate(File, u64),
}

/// Dropping it carries out what is left in `undo`.
#[derive(Debug)]
pub(crate) struct Candidate {
    /// Its volumes, of which there is at least one.
    pub plans: Vec<Plan>,
    pub file: OpenFile,
    pub undo: Vec<Undo>,
    pub notices: Vec<String>,
}

impl Candidate {
    pub fn identity(&self) -> &Identity {
        &self.plans[0].identity
    }

    pub fn is_shared(&self) -> bool {
        self.plans.iter().any(|plan| plan.spec.is_shared && !plan.spec.read_only)
    }

    pub fn errors(&self, predicate: &str) -> impl Iterator<Item = (String, ImageError)> {
        self.plans.iter().map(move |plan| (plan.spec.name.clone(), plan.spec.refused(predicate)))
    }

    pub fn lengthen(&mut self, end: u64) -> io::Result<()> {
        let plan = &self.plans[0];
        let file = direct::open(&plan.path, &plan.identity, OFlags::RDWR)?;
        let length = file.metadata()?.len();
        // The engine grows a qcow2 image that has a header.
        if length >= if plan.spec.is_qcow2() { 1 } else { end } {
            return Ok(());
        }
        self.undo.push(Undo::Truncate(file.try_clone()?, length));
        if plan.spec.is_qcow2() { chain::create(file.try_clone()?, end) } else { file.set_len(end) }?;
        file.sync_all()?;
        // A flush of a new file is worthless until its name is on the disk too.
        match plan.path.parent().map(File::open) {
            Some(Ok(folder)) => folder.sync_all().or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => Ok(()),
                _ => Err(error),
            }),
            _ => Ok(()),
        }
    }
}

impl Drop for Candidate {
    fn drop(&mut self) {
        for undo in self.undo.drain(..).rev() {
            let outcome = match &undo {
                Undo::Remove(path) => fs::remove_file(path),
                Undo::Truncate(file, length) => file.set_len(*length),
            };
            if let Err(error) = outcome {
                log::warn!("cannot take back the creation or growth of an image ({undo:?}): {error}");
            }
        }
    }
}
