//! A daemon in a folder of its own, and just enough of an NBD client.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const TWO_VOLUMES: &str = "\
[group.a]
weight = 300 # the important one
[volume.a]
path = 'a.raw'
size = '4MiB'
[volume.b]
path = 'b.raw'
size = '4MiB'
";

/// The folder is the runtime folder's parent too, so no command needs `--control`.
pub struct Rig {
    folder: TempDir,
    pub daemon: Option<Child>,
}

pub struct Outcome {
    pub status: i32,
    pub out: String,
    pub errors: String,
}

impl Rig {
    pub fn new(policy: &str) -> Self {
        let rig = Self { folder: tempfile::tempdir().unwrap(), daemon: None };
        rig.write_policy(policy);
        rig
    }

    pub fn serving(policy: &str) -> Self {
        let mut rig = Self::new(policy);
        rig.start(&[]);
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write_policy(&self, policy: &str) {
        fs::write(self.path("p.toml"), policy).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let (mut command, folder) = (Command::new(env!("CARGO_BIN_EXE_iofair")), self.folder.path());
        command.args(arguments).current_dir(folder).env_remove("NOTIFY_SOCKET").env_remove("IOFAIR_LOG");
        command
            .env("XDG_RUNTIME_DIR", folder)
            .env("XDG_STATE_HOME", folder.join("state"))
            .env("TMPDIR", folder);
        command
    }

    pub fn start(&mut self, environment: &[(&str, &str)]) {
        let mut command = self.command(&["serve", "p.toml"]);
        command.envs(environment.iter().copied()).stderr(File::create(self.path("log")).unwrap());
        let mut daemon = command.spawn().unwrap();
        wait_until(|| self.read("log").contains("iofair: serving") || daemon.try_wait().unwrap().is_some());
        assert!(self.daemon.insert(daemon).try_wait().unwrap().is_none(), "{}", self.read("log"));
    }

    /// The process that serves its one disk.
    pub fn worker(&self) -> i32 {
        let parent = format!("PPid:\t{}\n", self.daemon.as_ref().unwrap().id());
        let is_worker = |pid: &i32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.contains("iofair-worker") && status.contains(&parent) && !status.contains("zombie")
        };
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| name.to_str()?.parse().ok()).find(is_worker).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.daemon.as_ref().unwrap()), signal).unwrap();
    }

    /// Returns the exit status, unless the signal killed it.
    pub fn end(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.daemon.take().unwrap().wait().unwrap().code()
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code().unwrap(), out, errors }
    }

    pub fn ok(&self, arguments: &[&str]) -> String {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, 0, "{arguments:?}: {}", outcome.errors);
        outcome.out
    }

    #[track_caller]
    pub fn fails(&self, arguments: &[&str], status: i32, words: &str) {
        let outcome = self.run(arguments);
        assert!(outcome.errors.contains(words), "{arguments:?}: {}", outcome.errors);
        assert_eq!((outcome.status, outcome.out.as_str()), (status, ""), "{arguments:?}");
    }

    pub fn stat(&self) -> Value {
        serde_json::from_str(&self.ok(&["stat", "--json"])).unwrap()
    }

    pub fn volumes(&self) -> Value {
        serde_json::from_str::<Value>(&self.ok(&["volume", "list", "--json"])).unwrap()["volumes"].take()
    }

    pub fn connect(&self, export: &str) -> Client {
        let mut stream = UnixStream::connect(self.path("iofair/nbd.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.read_exact(&mut [0; 18]).unwrap();
        // Fixed newstyle without zeroes, and then NBD_OPT_EXPORT_NAME.
        let length = (export.len() as u32).to_be_bytes();
        stream
            .write_all(&[&b"\0\0\0\x03IHAVEOPT\0\0\0\x01"[..], &length, export.as_bytes()].concat())
            .unwrap();
        stream.read_exact(&mut [0; 10]).unwrap();
        Client(stream)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            let _ = (daemon.kill(), daemon.wait());
        }
    }
}

pub struct Client(UnixStream);

impl Client {
    pub fn write(&mut self, offset: u64, data: &[u8]) {
        self.send_write(offset, data);
        self.receive(0);
    }

    pub fn send_write(&mut self, offset: u64, data: &[u8]) {
        self.send(1, offset, data.len(), data);
    }

    pub fn read(&mut self, offset: u64, length: usize) -> Vec<u8> {
        self.send_read(offset, length);
        self.receive(length)
    }

    pub fn send_read(&mut self, offset: u64, length: usize) {
        self.send(0, offset, length, &[]);
    }

    fn send(&mut self, command: u8, offset: u64, length: usize, data: &[u8]) {
        let (start, length) = ([0x25, 0x60, 0x95, 0x13, 0, 0, 0, command], (length as u32).to_be_bytes());
        self.0.write_all(&[&start[..], &[0; 8], &offset.to_be_bytes(), &length, data].concat()).unwrap();
    }

    /// The data of the next reply, which must be a success.
    pub fn receive(&mut self, length: usize) -> Vec<u8> {
        let mut reply = vec![0; 16 + length];
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply[..8], [0x67, 0x44, 0x66, 0x98, 0, 0, 0, 0]);
        reply.split_off(16)
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}
