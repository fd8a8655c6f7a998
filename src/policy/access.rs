//! The keys that say who may come in: the `[tls]` table and each volume's lists.

use iofair_engine::{Allowed, Tls, TlsFiles};

use super::table::{Entry, Table};
use super::{Lines, Policy};
use crate::Usage;
use crate::os::accounts::find_user;
use crate::text::suggest;

const TLS_KEYS: [&str; 3] = ["certificate", "key", "client-ca"];

impl Policy {
    /// Reads the files that the `[tls]` table names.
    pub fn load_tls(&self) -> Result<Option<Tls>, Usage> {
        let load = |(files, lines): &(TlsFiles, Lines)| {
            Tls::load(files).map_err(|error| Usage(self.at(lines.of(error.key), format!("tls: {error}"))))
        };
        self.tls.as_ref().map(load).transpose()
    }
}

pub(super) fn read_tls(entry: &Entry) -> Result<(TlsFiles, Lines), Usage> {
    let entries = entry.entries("tls: ", "a [tls] table with certificate, key and client-ca")?;
    let table = Table::new(entries, entry.place(), &TLS_KEYS, |unknown| suggest(unknown.key, &TLS_KEYS))?;
    let [certificate, key, client_ca] = TLS_KEYS.map(|key| {
        table
            .get(key)
            .ok_or_else(|| entry.error(format!("tls needs a line such as {key} = \"{key}.pem\"")))?
            .path()
    });
    Ok((TlsFiles { certificate: certificate?, key: key?, client_ca: client_ca? }, table.lines))
}

pub(super) fn read_allowed(volume: &Table, policy: &Policy) -> Result<Allowed, Usage> {
    let mut allowed = Allowed::default();
    if let Some(entry) = volume.get("allow-certificates") {
        if policy.tls.is_none() {
            return Err(entry.refuse("needs a [tls] table with certificate, key and client-ca; add one"));
        }
        allowed.certificates = names(entry)?;
    }
    if let Some(entry) = volume.get("allow-users") {
        let advice = "write a name that `getent passwd` lists, or a number";
        let find = |name: &String| {
            find_user(name)
                .ok_or_else(|| entry.refuse(format!("{name:?} is not a user on this machine; {advice}")))
        };
        allowed.users = names(entry)?.iter().map(find).collect::<Result<_, _>>()?;
    }
    Ok(allowed)
}

/// An empty list could mean everybody or nobody.
fn names(entry: &Entry) -> Result<Vec<String>, Usage> {
    let names: Vec<_> = entry.texts()?.iter().map(|name| name.trim().to_owned()).collect();
    if names.is_empty() || names.iter().any(|name| name.is_empty() || name == "*") {
        return Err(entry.refuse("takes whole names; list at least one, or remove the key"));
    }
    Ok(names)
}
