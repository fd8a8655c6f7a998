//! Times small reads of a disk: what a request that nothing holds back would see.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::mpsc::{self, Receiver, TrySendError};
use std::time::{Duration, Instant};

use iofair_disk::Device;

/// Often enough for a 99th percentile over 10 s.
const LEAST_PAUSE: Duration = Duration::from_millis(17);
/// On a slow disk the pauses grow, so that the reads take a twentieth of its time.
const PAUSE_PER_READ: u32 = 20;
/// The first reads may have waited for seconds behind a queue.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const UNREAD_SAMPLES: usize = 256;

/// Its thread ends with the next read after it is dropped.
pub struct TestReader(Receiver<f64>);

pub fn open_for_test_reads(device: &Device) -> io::Result<File> {
    let node = format!("/dev/{}", device.name.replace('!', "/"));
    let named = |error: io::Error| io::Error::new(error.kind(), format!("cannot read {node}: {error}"));
    let number = std::fs::metadata(&node).map_err(named)?.rdev();
    if (libc::major(number), libc::minor(number)) != (device.number.major, device.number.minor) {
        return Err(named(io::Error::other("it is another device")));
    }
    OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(&node).map_err(named)
}

impl TestReader {
    pub fn start(device: &Device) -> io::Result<TestReader> {
        let file = open_for_test_reads(device)?;
        let block = device.sector_bytes.max(4096) as usize;
        let blocks = (device.size_bytes / block as u64).max(1);
        let (samples, receiver) = mpsc::sync_channel(UNREAD_SAMPLES);
        std::thread::Builder::new().name("test reads".into()).spawn(move || {
            let mut memory = vec![0; 2 * block];
            let start = memory.as_ptr().align_offset(block);
            let mut fastest = Duration::MAX;
            for count in 1_u64.. {
                // Steps of the golden ratio spread evenly over the disk.
                let index =
                    (u128::from(count.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * u128::from(blocks)) >> 64;
                let began = Instant::now();
                let read = file.read_at(&mut memory[start..start + block], index as u64 * block as u64);
                let took = began.elapsed();
                if read.is_err()
                    || matches!(samples.try_send(took.as_secs_f64()), Err(TrySendError::Disconnected(_)))
                {
                    return;
                }
                fastest = fastest.min(took);
                std::thread::sleep((fastest * PAUSE_PER_READ).clamp(LEAST_PAUSE, LONGEST_PAUSE));
            }
        })?;
        Ok(TestReader(receiver))
    }

    /// The latencies since the last call, in seconds.
    pub fn samples(&self) -> Vec<f64> {
        self.0.try_iter().collect()
    }
}
