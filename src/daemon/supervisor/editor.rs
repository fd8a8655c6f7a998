//! Changes one of the policy's files, through another process. All that can fail comes before the commit.

use std::path::{Path, PathBuf};

use anyhow::Context;
use iofair::policy::{Edit, Policy, Source, Sources};
use iofair_link::path::AnyPath;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file_requests::{self, PATIENCE};
use crate::daemon::files::{Failure, FileRequest, MOUNT_PATIENCE};
use crate::daemon::process::Process;

pub struct Editor(Process);

/// The new text is being written beside its file. Dropping this takes it away.
pub struct Prepared {
    editor: Option<Editor>,
    file: PathBuf,
}

pub fn cannot_take(file: &Path) -> String {
    format!("nothing was changed, as {file:?} cannot take the change")
}

impl Editor {
    /// With the files as they are now, which may hold edits that are not in force.
    pub fn open(policy: &Policy) -> anyhow::Result<(Self, Sources)> {
        let open = || {
            let editor = Self(file_requests::start()?);
            let main = editor.ask(&FileRequest::EditPolicy(AnyPath(policy.file.clone())), MOUNT_PATIENCE)?;
            let included = editor.ask(&policy.include.clone().map(AnyPath), PATIENCE)?;
            anyhow::Ok((editor, Sources::new(Source::new(&policy.file, main)?, included)))
        };
        open().with_context(|| cannot_take(&policy.file))
    }

    pub fn prepare(self, edit: Edit) -> anyhow::Result<Prepared> {
        self.ask::<()>(&edit, MOUNT_PATIENCE).with_context(|| cannot_take(&edit.file))?;
        Ok(Prepared { editor: Some(self), file: edit.file })
    }

    fn ask<A: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        patience: std::time::Duration,
    ) -> anyhow::Result<A> {
        Ok(file_requests::ask::<Result<A, Failure>>(&self.0, message, patience)??)
    }
}

impl Prepared {
    pub fn commit(mut self) -> anyhow::Result<()> {
        let Some(Editor(process)) = self.editor.take() else { return Ok(()) };
        let saved = file_requests::ask::<Result<(), Failure>>(&process, &true, PATIENCE);
        let saved = saved.context("it may yet get the new text").and_then(|saved| Ok(saved?));
        saved.with_context(|| cannot_take(&self.file))
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        // What stays behind if this fails is a hidden file, which no policy includes.
        self.editor.iter().for_each(|editor| _ = editor.ask::<()>(&false, MOUNT_PATIENCE));
    }
}
