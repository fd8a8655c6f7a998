//! What a job's `ioengine` means here, where iofair's own engine sends every request.

use super::names::{is_among, nearest_among};
use super::sections::Setting;
use crate::input::InputError;

/// Engines for local files. The synchronous ones have one request in flight whatever `iodepth` says.
const SYNCHRONOUS: &str = "sync psync vsync pvsync pvsync2 mmap splice";
const QUEUEING: &str = "libaio aio io_uring posixaio windowsaio solarisaio";
/// Engines that carry the same reads and writes to another kind of storage.
const SYNCHRONOUS_TRANSPORTS: &str =
    "gfapi http libhdfs libcufile libhipfile ime_psync ime_psyncv pmemblk dev-dax libpmem libzbc mtd";
const QUEUEING_TRANSPORTS: &str = "nbd rbd rados libblkio libiscsi nfs dfs gfapi_async ime_aio xnvme io_uring_cmd \
    sg librpma_apm_client librpma_gpspm_client";
/// Transports that fio loads from other projects. Others are named by their path.
const PLUGINS: &str = "spdk spdk_bdev spdk_nvme";

const REFUSED: [(&str, &str); 3] = [
    ("does no I/O", "null cpp_null cpuio exec page_fault"),
    ("uses the network, and no disk", "net netsplice rdma librpma_apm_server librpma_gpspm_server"),
    (
        "measures other operations on files than reads and writes",
        "falloc ftruncate e4defrag filecreate filestat filedelete dircreate dirstat dirdelete",
    ),
];

#[derive(Clone, Copy, Default)]
pub struct Engine {
    /// It can have several requests in flight.
    pub queues: bool,
    /// It goes to other storage than a local file, and so past the page cache.
    pub is_transport: bool,
    /// Its options may have any name.
    pub is_plugin: bool,
}

impl Engine {
    /// Refuses one whose work is not reads and writes.
    pub fn of(setting: &Setting) -> Result<Self, InputError> {
        let typed = setting.value.as_deref().unwrap_or_default().to_lowercase();
        // After a colon come an engine's arguments, or the path of an external one.
        let typed = typed.strip_prefix("external:").unwrap_or(typed.split(':').next().unwrap_or_default());
        let name = typed.rsplit('/').next().unwrap_or_default();
        if let Some((work, _)) = REFUSED.iter().find(|(_, names)| is_among(name, names)) {
            return Err(
                setting.refuse(format!("this engine {work}; use one such as libaio, or remove the job"))
            );
        }
        let is_external = setting.value.as_ref().is_some_and(|text| text.starts_with("external:"));
        let is_plugin = is_external || typed.contains(['/', '.']) || is_among(name, PLUGINS);
        let (queues, is_transport) = match name {
            _ if is_among(name, SYNCHRONOUS) => (false, false),
            _ if is_among(name, QUEUEING) => (true, false),
            _ if is_among(name, SYNCHRONOUS_TRANSPORTS) => (false, true),
            _ if is_among(name, QUEUEING_TRANSPORTS) || is_plugin => (true, true),
            _ => {
                let known = [SYNCHRONOUS, QUEUEING, SYNCHRONOUS_TRANSPORTS, QUEUEING_TRANSPORTS, PLUGINS];
                return Err(setting.refuse(match nearest_among(name, known) {
                    Some(name) => format!("unknown engine; did you mean {name}?"),
                    None => "unknown engine; use libaio, or psync for one request at a time".to_owned(),
                }));
            }
        };
        Ok(Self { queues, is_transport, is_plugin })
    }
}
