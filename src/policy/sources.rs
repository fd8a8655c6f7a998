//! All the files of a policy: the main one, and those in the folder that it includes.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use iofair_link::path::AnyPath;
use serde::{Deserialize, Serialize};

use super::source::MOST_BYTES;
use super::{Line, Source, top};
use crate::Usage;

#[derive(Clone)]
pub struct Sources {
    pub(super) main: Arc<Source>,
    /// In the order of their names.
    pub(super) included: Vec<Arc<Source>>,
    pub(super) lacks_folder: bool,
}

/// The included files on their way to another process.
#[derive(Default, Serialize, Deserialize)]
pub struct Included {
    files: Vec<(AnyPath, String)>,
    lacks_folder: bool,
}

/// A new text for one file. `None` stands for no file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edit {
    #[serde(with = "iofair_link::path")]
    pub file: PathBuf,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Included {
    /// The files `*.toml`, but for hidden ones, which editors leave, and the `main` one.
    pub fn read(folder: &Path, main: &Path) -> Result<Self, Usage> {
        let unreadable =
            |error| Usage(format!("cannot read the folder {folder:?} that {main:?} includes: {error}"));
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Self { files: Vec::new(), lacks_folder: true });
            }
            entries => entries.map_err(unreadable)?,
        };
        let identity = |meta: fs::Metadata| (meta.dev(), meta.ino());
        let (main_identity, mut files, mut bytes) = (main.metadata().map(identity).ok(), Vec::new(), 0);
        for entry in entries {
            let name = entry.map_err(unreadable)?.file_name();
            if name.as_bytes().starts_with(b".") || !name.as_bytes().to_ascii_lowercase().ends_with(b".toml")
            {
                continue;
            }
            let file = folder.join(name);
            match file.metadata() {
                // A pipe would block.
                Ok(meta) if !meta.is_file() => {
                    return Err(Usage(format!(
                        "{file:?} is included, but is no regular file; move or rename it"
                    )));
                }
                Ok(meta) if main_identity == Some(identity(meta.clone())) => continue,
                _ => {}
            }
            let text = Source::read_text(&file)?;
            bytes += text.len() as u64;
            if bytes > MOST_BYTES {
                return Err(Usage(format!(
                    "the files in {folder:?} are over 16 MiB, too large to be a policy"
                )));
            }
            files.push((AnyPath(file), text));
        }
        files.sort_by(|(one, _), (other, _)| one.0.as_os_str().cmp(other.0.as_os_str()));
        Ok(Self { files, lacks_folder: false })
    }

    /// What `main` includes.
    pub fn of(main: &Source) -> Result<Self, Usage> {
        top::include(main)?.map_or(Ok(Self::default()), |folder| Self::read(&folder, &main.file))
    }
}

impl Sources {
    pub fn read(file: &Path) -> Result<Self, Usage> {
        let main = Source::read(file)?;
        Included::of(&main).map(|included| Self::new(main, included))
    }

    pub fn new(main: Source, Included { files, lacks_folder }: Included) -> Self {
        let included = files.into_iter().map(|(AnyPath(file), text)| Arc::new(Source::included(&file, text)));
        Self { main: Arc::new(main), included: included.collect(), lacks_folder }
    }

    pub(super) fn to_included(&self) -> Included {
        let files = self.included.iter().map(|it| (AnyPath(it.file.to_path_buf()), it.text.clone()));
        Included { files: files.collect(), lacks_folder: self.lacks_folder }
    }

    /// The main one first.
    pub(super) fn all(&self) -> impl Iterator<Item = &Source> {
        [&self.main].into_iter().chain(&self.included).map(Arc::as_ref)
    }

    pub(super) fn holding(&self, line: &Line) -> Option<&Source> {
        self.all().find(|source| source.is_included.then_some(&source.file) == line.included.as_ref())
    }

    pub fn edited(&self, Edit { file, new, .. }: &Edit) -> Self {
        let mut edited = self.clone();
        if let Some(text) = new.clone().filter(|_| *self.main.file == **file) {
            edited.main = Arc::new(self.main.with_text(text));
            return edited;
        }
        edited.included.retain(|source| source.file.as_os_str() != file.as_os_str());
        if let Some(text) = new {
            let index = edited.included.partition_point(|source| source.file.as_os_str() < file.as_os_str());
            edited.included.insert(index, Arc::new(Source::included(file, text.clone())));
            edited.lacks_folder = false;
        }
        edited
    }
}

impl From<Source> for Sources {
    fn from(main: Source) -> Self {
        Self::new(main, Included::default())
    }
}

impl Edit {
    /// The edit that takes this one back.
    pub fn reversed(&self) -> Self {
        Self { file: self.file.clone(), old: self.new.clone(), new: self.old.clone() }
    }

    pub(super) fn of(source: &Source, new: Option<String>) -> Self {
        Self { file: source.file.to_path_buf(), old: Some(source.text.clone()), new }
    }
}
