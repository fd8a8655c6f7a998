//! The server's TLS settings. Every client must show a certificate.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};

/// Files in PEM form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    /// The server's, followed by any intermediate ones.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities that sign clients' certificates.
    pub client_ca: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("{key} {path:?} {problem}")]
pub struct TlsError {
    /// The policy's key for the file at fault.
    pub key: &'static str,
    path: PathBuf,
    problem: String,
}

#[derive(Clone, Debug)]
pub struct Tls(pub(super) Arc<ServerConfig>);

impl Tls {
    pub fn load(files: &TlsFiles) -> Result<Self, TlsError> {
        let (certificate, key, client_ca) =
            (("certificate", &*files.certificate), ("key", &*files.key), ("client-ca", &*files.client_ca));
        let chain = certificates(certificate)?;
        let private_key = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(blame(key, "give a private key in PEM form, with no passphrase"))?;
        let mut authorities = RootCertStore::empty();
        let advice = "give the certificate of the authority that signs the clients'";
        for authority in certificates(client_ca)? {
            authorities.add(authority).map_err(blame(client_ca, advice))?;
        }
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is small and needs only a C compiler"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(authorities.into(), Arc::clone(&provider))
            .build()
            .map_err(blame(client_ca, advice))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring has ciphers for both versions")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, private_key)
            .map_err(blame(key, "give the key of that certificate, which must be X.509 version 3"))?;
        // Connections are few and long, so each proves its certificate afresh.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Self(Arc::new(config)))
    }
}

/// A policy's key, and the path that it gives.
type Named<'a> = (&'static str, &'a Path);

fn blame<E: Display>((key, path): Named, advice: &str) -> impl FnOnce(E) -> TlsError {
    move |cause| TlsError { key, path: path.into(), problem: format!("cannot be used: {cause}; {advice}") }
}

fn read(file: Named) -> Result<Vec<u8>, TlsError> {
    let is_regular = std::fs::metadata(file.1).map(|status| status.is_file());
    let bytes = match is_regular {
        Ok(false) => Err(std::io::Error::other("it is not a regular file")),
        _ => std::fs::read(file.1),
    };
    let bytes = bytes.map_err(blame(file, "name a file that the daemon's user can read"))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(file: Named) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let advice = "give a file with a -----BEGIN CERTIFICATE----- line";
    let found: Vec<_> = CertificateDer::pem_slice_iter(&read(file)?)
        .collect::<Result<_, _>>()
        .map_err(blame(file, advice))?;
    if found.is_empty() { Err(blame(file, advice)("it holds no certificate")) } else { Ok(found) }
}
