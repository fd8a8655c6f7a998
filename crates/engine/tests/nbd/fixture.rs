//! An engine with volumes on scratch files, each in a group of its own name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use iofair_disk::Image;
use iofair_engine::{
    Acceptor, Catalog, Counters, Destination, DiskStats, Disks, Engine, Group, Host, Layout, Offer, Volume,
};
use iofair_sched::GroupSettings;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use crate::client::Client;

pub const MIB: usize = 1 << 20;

/// What stands between the catalog and the engine, where the daemon has two processes.
struct Between<T>(Arc<T>);

impl Host for Between<Catalog> {
    fn on_closed(&self, id: u64) {
        self.0.close([id]);
    }

    fn opened_devices(&self) -> BTreeSet<u32> {
        BTreeSet::new()
    }
}

/// It keeps the clients in order.
type Link = Sender<(u64, iofair_engine::Client)>;

impl Destination for Between<Link> {
    fn adopt(&self, since: u64, client: iofair_engine::Client) -> bool {
        self.0.send((since, client)).is_ok()
    }
}

pub struct Fixture {
    pub engine: Engine,
    pub layout: Layout,
    disks: Arc<Disks>,
    link: Arc<Link>,
    catalog: Arc<Catalog>,
    acceptor: Acceptor,
    folder: TempDir,
    /// Apart from the images, because the path of a socket must be short.
    sockets: TempDir,
}

impl Fixture {
    pub fn new(names: &[&str], size: usize) -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let catalog = Arc::<Catalog>::default();
        let disks = Disks::new(Arc::new(Between(Arc::clone(&catalog)))).unwrap();
        let ((link, clients), worker) = (channel(), Arc::clone(&disks));
        std::thread::spawn(move || clients.iter().for_each(|(since, client)| worker.adopt(since, client)));
        let mut fixture = Self {
            link: Arc::new(link),
            engine: Engine::new(Arc::clone(&disks), Default::default(), |_| Vec::new()),
            acceptor: Acceptor::start(Arc::clone(&catalog)).unwrap(),
            disks,
            catalog,
            layout: Layout::default(),
            folder,
            sockets: TempDir::new().unwrap(),
        };
        for &name in names {
            fixture.layout.groups.push(Group::new(name, GroupSettings::default()));
            let image = fixture.image(name, size);
            fixture.layout.volumes.push(Volume::new(name, name, image));
        }
        fixture.apply();
        let listener = UnixListener::bind(fixture.socket()).unwrap();
        fixture.acceptor.listen(listener.into());
        fixture
    }

    pub fn image(&self, name: &str, size: usize) -> Image {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(self.file(name));
        Image::scratch(file.unwrap(), 0, size as u64).unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.sockets.path().join("nbd")
    }

    pub fn apply(&mut self) {
        let change = self.engine.prepare(self.layout.clone()).unwrap();
        assert_eq!(self.engine.commit(change, &mut |_| BTreeMap::new()).failures, BTreeMap::new());
        let offer = |Volume { name, image, .. }: &Volume| {
            let (size, read_only, allowed) = (image.size, image.read_only, Default::default());
            let destination = Some(Arc::new(Between(Arc::clone(&self.link))) as _);
            (name.clone(), Offer { size, read_only, allowed, takes_vms: false, since: 0, destination })
        };
        self.catalog.update(self.layout.volumes.iter().map(offer).collect(), None);
    }

    /// Has another engine take over, as a restart does.
    pub fn replace_engine(&mut self) {
        let handover = self.engine.hand_over().unwrap();
        self.engine = Engine::new(Arc::clone(&self.disks), Default::default(), |_| Vec::new());
        self.engine.take_over(handover, || Ok(())).unwrap();
    }

    pub fn stats(&self) -> Vec<DiskStats> {
        self.disks.stats(Duration::from_secs(60)).unwrap()
    }

    pub fn cap_iops(&mut self, group: usize, iops: u64) {
        self.layout.groups[group].settings.max.write.iops = NonZeroU64::new(iops);
        self.apply();
    }

    pub fn connect(&self, name: &str, structured: bool) -> Client {
        Client::connect(&self.socket(), name, structured).unwrap()
    }

    pub fn counters(&self, group: &str) -> Counters {
        self.stats()[0].groups[group].activity.total
    }

    pub fn wait_until(&self, holds: impl Fn(&DiskStats) -> bool) {
        let start = Instant::now();
        while !holds(&self.stats()[0]) {
            assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    // Repeated with a prime period, because generating megabytes is slow in a debug build.
    let mut block = vec![0; len.min(8191)];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut block);
    let mut bytes = block.repeat(len.div_ceil(8191));
    bytes.truncate(len);
    bytes
}
