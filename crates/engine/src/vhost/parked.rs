//! A VM's connection that no thread is serving: all that its messages have set up, and its unanswered requests.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use iofair_link::Passed;
use serde::{Deserialize, Serialize};

use super::Violation;
use super::blk;
use super::connection::{Connection, Context};
use super::dirty_log::{DirtyLog, Gap};
use super::journal::Journals;
use super::mapping::Mapping;
use super::memory::{GuestMemory, GuestRange};
use super::queue::Queue;
use super::ring::Shape;

#[derive(Serialize, Deserialize)]
pub(crate) struct Parked {
    #[serde(with = "iofair_link::owned")]
    pub(super) socket: OwnedFd,
    pub(super) setup: Box<Setup>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Setup {
    back_channel: Option<Passed>,
    fetched_size: Option<u64>,
    features: u64,
    regions: Vec<(GuestRange, MappedFile)>,
    /// With the number of queues, and of entries in each.
    journals: Option<(MappedFile, u16, u16)>,
    #[serde(default)]
    log: LogSetup,
    queues: Vec<QueueSetup>,
    /// What has been read of a message, which may be whole and waiting for its queue to drain.
    #[serde(with = "serde_bytes")]
    message: Vec<u8>,
    message_files: Vec<Passed>,
}

#[derive(Serialize, Deserialize)]
struct MappedFile {
    file: Passed,
    offset: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct LogSetup {
    /// With its length.
    bitmap: Option<(MappedFile, u64)>,
    notifier: Option<Passed>,
    gap: Gap,
}

#[derive(Serialize, Deserialize)]
struct QueueSetup {
    shape: Shape,
    base: u16,
    kick: Option<Passed>,
    call: Option<Passed>,
    error: Option<Passed>,
    disabled: bool,
    halted: bool,
    /// Their heads, if the queue is running.
    unanswered: Option<Vec<u16>>,
}

fn copy(file: impl AsFd) -> io::Result<Passed> {
    file.as_fd().try_clone_to_owned().map(Passed)
}

fn mapped_file(mapping: &Mapping) -> io::Result<MappedFile> {
    Ok(MappedFile { file: copy(&mapping.file)?, offset: mapping.offset })
}

impl Parked {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self { socket, setup: Box::default() }
    }

    pub(super) fn of(connection: &Connection) -> io::Result<Self> {
        let regions = connection.memory.regions.iter().map(|(place, it)| Ok((*place, mapped_file(it)?)));
        let journals = |it: &Rc<Journals>| {
            mapped_file(&it.mapping).map(|mapped_file| (mapped_file, it.queues, it.entries))
        };
        let setup = Setup {
            back_channel: connection.back_channel.as_ref().map(copy).transpose()?,
            fetched_size: connection.fetched_size,
            features: connection.features,
            regions: regions.collect::<io::Result<_>>()?,
            journals: connection.journals.as_ref().map(journals).transpose()?,
            log: LogSetup::of(&connection.log)?,
            queues: connection.queues.iter().map(QueueSetup::of).collect::<io::Result<_>>()?,
            message: connection.message.bytes.clone(),
            message_files: connection.message.files.iter().map(copy).collect::<io::Result<_>>()?,
        };
        Ok(Self { socket: copy(&connection.socket.file)?.0, setup: Box::new(setup) })
    }
}

impl Setup {
    /// Brings a new connection to where the old one was.
    pub(super) fn restore(self, connection: &mut Connection, context: &mut Context) -> Result<(), Violation> {
        let (closer, quota) = (connection.resources.closer.clone(), Rc::clone(&connection.resources.quota));
        let adopt = |Passed(file): Passed| closer.adopt(file);
        connection.back_channel = self.back_channel.map(adopt);
        connection.message.files = self.message_files.into_iter().map(adopt).collect();
        (connection.message.bytes, connection.readable) = (self.message, true);
        (connection.fetched_size, connection.features) = (self.fetched_size, self.features);
        let mut memory = GuestMemory::default();
        for (place, MappedFile { file, offset }) in self.regions {
            memory.add(place, file.0, offset, &quota)?;
        }
        connection.memory = Rc::new(memory);
        if let Some((MappedFile { file, offset }, queues, entries)) = self.journals {
            connection.journals = Some(Rc::new(Journals::open(file.0, offset, queues, entries, &quota)?));
        }
        let eventfd = |file: Option<Passed>| file.map(|file| adopt(file).into_eventfd()).transpose();
        connection.log.switch(self.features & blk::LOG_ALL != 0);
        connection.log.notifier.replace(eventfd(self.log.notifier)?);
        if let Some((MappedFile { file, offset }, len)) = self.log.bitmap {
            connection.log.set_bitmap(Mapping::new(file.0, offset, len, &quota)?);
        }
        for (index, setup) in (0..=u8::MAX).zip(self.queues) {
            let queue = connection.queue(index.into())?;
            (queue.shape, queue.base) = (setup.shape, setup.base);
            (queue.call, queue.error) = (eventfd(setup.call)?, eventfd(setup.error)?);
            if let Some(unanswered) = setup.unanswered {
                connection.start_queue(index, eventfd(setup.kick)?, context.watcher)?;
                if let Some(ring) = &mut connection.queues[usize::from(index)].ring {
                    ring.inherit(setup.base, unanswered);
                }
                connection.take_inherited(index, context);
            }
            let queue = &mut connection.queues[usize::from(index)];
            (queue.disabled, queue.halted) = (setup.disabled, setup.halted || queue.halted);
        }
        // For the VM, no queue has started.
        connection.log.gap.set(self.log.gap);
        connection.plan_announcement(context.now);
        Ok(())
    }
}

impl LogSetup {
    fn of(log: &DirtyLog) -> io::Result<Self> {
        let bitmap = |it: &Mapping| mapped_file(it).map(|mapped_file| (mapped_file, it.span.len() as u64));
        Ok(Self {
            bitmap: log.bitmap().as_ref().map(bitmap).transpose()?,
            notifier: log.notifier.borrow().as_ref().map(copy).transpose()?,
            gap: log.gap.get(),
        })
    }
}

impl QueueSetup {
    fn of(queue: &Queue) -> io::Result<Self> {
        Ok(Self {
            shape: queue.shape,
            base: queue.ring.as_ref().map_or(queue.base, |ring| ring.base()),
            kick: queue.kick.as_ref().map(|kick| copy(&kick.file)).transpose()?,
            call: queue.call.as_ref().map(copy).transpose()?,
            error: queue.error.as_ref().map(copy).transpose()?,
            disabled: queue.disabled,
            halted: queue.halted,
            unanswered: queue.ring.as_ref().map(|ring| ring.unanswered()),
        })
    }
}
