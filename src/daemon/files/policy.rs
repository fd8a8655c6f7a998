//! The requests for the policy's files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use iofair::policy::{Edit, Included, Source};
use iofair_link::Link;
use iofair_link::path::AnyPath;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::Failure;
use super::save::{Replacement, sync_folder_of};

pub fn read(link: &Link, file: &Path) -> io::Result<()> {
    let texts = read_main(file).and_then(|main| Ok((main.text().to_owned(), Included::of(&main)?)));
    answer(link, texts)
}

pub fn edit(link: &Link, main: &Path) -> io::Result<()> {
    answer(link, read_main(main).map(|main| main.text().to_owned()))?;
    // The supervisor may give the change up at each step.
    let Ok(folder) = link.receive::<Option<AnyPath>>() else { return Ok(()) };
    let included = folder.map_or(Ok(Included::default()), |AnyPath(folder)| Included::read(&folder, main));
    answer(link, included.map_err(Into::into))?;
    let Ok(edit) = link.receive::<Edit>() else { return Ok(()) };
    probe(&edit);
    answer(link, Ok(()))?;
    let pending = Pending::prepare(&edit, main);
    let Ok(goes_on) = link.receive() else { return Ok(()) };
    answer(link, pending.and_then(|it| if goes_on { it.commit(&edit) } else { Ok(()) }))
}

fn answer(link: &Link, result: anyhow::Result<impl Serialize>) -> io::Result<()> {
    link.send(&result.map_err(Failure::from))
}

/// A pipe that was read once would block, or read as an empty policy.
fn read_main(file: &Path) -> anyhow::Result<Source> {
    let is_special = file.metadata().is_ok_and(|meta| !meta.is_file());
    ensure!(!is_special, "{file:?} cannot be read again; start the daemon with a regular policy file");
    Ok(Source::read(file)?)
}

/// Waits for a frozen filesystem, in a way that leaves no trace if this process is killed meanwhile.
fn probe(Edit { file, old, .. }: &Edit) {
    match old {
        Some(_) => drop(File::options().write(true).open(file).and_then(|it| it.write_at(&[], 0))),
        None => drop(file.ancestors().skip(1).find(|it| it.exists()).map(tempfile::tempfile_in)),
    }
}

/// An edit that is ready to be made. Dropped, it leaves no trace.
enum Pending {
    Replace(Replacement),
    /// The file is dropped before its folder.
    Create(NamedTempFile, NewFolder),
    Remove,
}

/// A folder that was made for the file, if any. Dropping it removes it, unless it holds something.
struct NewFolder(Option<PathBuf>);

impl Pending {
    fn prepare(Edit { file, old, new }: &Edit, main: &Path) -> anyhow::Result<Self> {
        let Some(text) = new else { return Ok(Self::Remove) };
        if old.is_some() {
            return Replacement::prepare(file, text.clone()).map(Self::Replace);
        }
        let folder = file.parent().unwrap_or(file);
        let made = match fs::create_dir(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => NewFolder(None),
            made => made
                .map(|()| NewFolder(Some(folder.into())))
                .with_context(|| format!("cannot make {folder:?}"))?,
        };
        made.0.iter().for_each(|folder| sync_folder_of(folder));
        let mut draft = NamedTempFile::with_prefix_in(".iofair-", folder)?;
        // Whoever may read the main file needs this one too.
        let meta = main.metadata()?;
        let _ = std::os::unix::fs::fchown(&draft, None, Some(meta.gid()));
        draft.as_file().set_permissions(fs::Permissions::from_mode(meta.mode() & 0o664 | 0o600))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(Self::Create(draft, made))
    }

    fn commit(self, Edit { file, old, .. }: &Edit) -> anyhow::Result<()> {
        ensure!(fs::read_to_string(file).ok() == *old, "something else has just changed it; try again");
        match self {
            Self::Replace(replacement) => return Ok(replacement.commit()?),
            Self::Create(draft, _folder) => drop(draft.persist_noclobber(file).map_err(|it| it.error)?),
            Self::Remove => fs::remove_file(file)?,
        }
        sync_folder_of(file);
        Ok(())
    }
}

impl Drop for NewFolder {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}
