//! The edits of `iofair volume` to a volume that is declared. They are made both to the files as they were read and
//! as they are now, so they rest on a file's syntax alone.

use toml_edit::Value;

use super::additions::MARK;
use super::edit::{remove, rewrite, table_names};
use super::{Edit, Policy, Running, Source, Sources, Volume, lineage};
use crate::Usage;
use crate::units::show_size;

impl Sources {
    /// `None` if no file has it. What `volume add` wrote goes whole, unless others need its group.
    pub fn without_volume(&self, volume: &Volume, policy: &Policy) -> Result<Option<Edit>, Usage> {
        let (name, group) = (&volume.image.name, &volume.group);
        let Some(source) = self.declaring(volume)? else { return Ok(None) };
        let entangled = || {
            let advice = "give each volume a [volume.NAME] table";
            Usage(format!("volume {name:?}: cannot edit {:?} as it is laid out; {advice}", source.file))
        };
        let mut rest = source.with_text(remove(source, ("volume", name))?.ok_or_else(entangled)?);
        if !source.is_included || !source.text.starts_with(MARK) {
            return Ok(Some(Edit::of(source, Some(rest.text))));
        }
        let is_needed = policy.volumes.iter().any(|it| it.group == *group && it.image.name != *name)
            || policy.groups.keys().any(|it| lineage(it).nth(1) == Some(group))
            || policy.groups.get(group).is_some_and(|it| it.cgroups.is_some());
        if !is_needed && let Some(text) = remove(&rest, ("group", group))? {
            rest = rest.with_text(text);
        }
        Ok(Some(Edit::of(source, (!table_names(&rest)?.is_empty()).then_some(rest.text))))
    }

    pub fn with_size(&self, volume: &Volume, bytes: u64) -> Result<Edit, Usage> {
        let name = &volume.image.name;
        let gone = || {
            Usage(format!("volume {name:?} is no longer in the policy's files; put it back, or remove it"))
        };
        let source = self.declaring(volume)?.ok_or_else(gone)?;
        let text =
            rewrite(source, ("volume", name), "size", Some(Value::from(show_size(bytes)).to_string()))?;
        Ok(Edit::of(source, Some(text)))
    }

    /// Fails if these files, which may hold edits that are not in force, would not start the daemon with one more.
    pub fn check_edit(&self, edit: &Edit, running: &Running) -> Result<(), Usage> {
        fn texts(sources: &Sources) -> impl Iterator<Item = &str> {
            sources.all().map(Source::text)
        }
        if texts(self).eq(texts(running.sources())) {
            return Ok(());
        }
        let advice = "run `iofair reload` first";
        match Policy::parse_all(&self.edited(edit)) {
            Ok(policy) if policy.include != running.include && edit.old.is_none() => {
                Err(Usage(format!("include has been changed in {:?}; {advice}", running.file)))
            }
            Err(error) if Policy::parse_all(self).is_ok() => {
                Err(Usage(format!("the files hold an edit that clashes with this one; {advice}: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// The file that had it comes first, and must be readable.
    fn declaring(&self, volume: &Volume) -> Result<Option<&Source>, Usage> {
        let declares = |source| Ok(table_names(source)?.contains(&("volume", volume.image.name.clone())));
        match self.holding(&volume.lines.table) {
            Some(source) if declares(source)? => Ok(Some(source)),
            _ => Ok(self.all().find(|source| declares(source).is_ok_and(|it| it))),
        }
    }
}
