//! What each control message does to a connection.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use iofair_sched::Instant;
use rustix::net::{AddressFamily, sockopt};

use super::blk::{self, MAX_QUEUES};
use super::channel::{self, Message};
use super::connection::{Connection, Context};
use super::dirty_log::DirtyLog;
use super::eventfd::EventFd;
use super::journal::{Journal, Journals};
use super::mapping::Mapping;
use super::memory::{GuestMemory, GuestRange, MAX_REGIONS};
use super::queue::{Queue, signal};
use super::ring::Ring;
use super::watch::{EventSource, Watcher};
use super::{Violation, require};

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const RESET_OWNER: u32 = 4;
const SET_MEM_TABLE: u32 = 5;
const SET_LOG_BASE: u32 = 6;
const SET_LOG_FD: u32 = 7;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_BASE: u32 = 10;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_KICK: u32 = 12;
const SET_VRING_CALL: u32 = 13;
const SET_VRING_ERR: u32 = 14;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_PROTOCOL_FEATURES: u32 = 16;
const GET_QUEUE_NUM: u32 = 17;
const SET_VRING_ENABLE: u32 = 18;
const SET_BACKEND_REQ_FD: u32 = 21;
const GET_CONFIG: u32 = 24;
const SET_CONFIG: u32 = 25;
const GET_INFLIGHT_FD: u32 = 31;
const SET_INFLIGHT_FD: u32 = 32;
const GET_MAX_MEM_SLOTS: u32 = 36;
const ADD_MEM_REG: u32 = 37;
const REM_MEM_REG: u32 = 38;
/// From us to the VM.
const CONFIG_CHANGE: u32 = 2;

const MQ: u64 = 1 << 0;
const LOG_SHMFD: u64 = 1 << 1;
const REPLY_ACK: u64 = 1 << 3;
const BACKEND_REQ: u64 = 1 << 5;
const CONFIG: u64 = 1 << 9;
const INFLIGHT_SHMFD: u64 = 1 << 12;
const CONFIGURE_MEM_SLOTS: u64 = 1 << 15;
const PROTOCOL_FEATURES: u64 =
    MQ | LOG_SHMFD | REPLY_ACK | BACKEND_REQ | CONFIG | INFLIGHT_SHMFD | CONFIGURE_MEM_SLOTS;

/// Beside a queue's number: no descriptor comes with the message.
const NO_FILE: u64 = 1 << 8;
/// Beside a queue's addresses: changes to its used ring go in the dirty log.
const LOG_USED: u32 = 1 << 0;
/// Lists of regions, and the config's bytes, start this far into their payloads.
const REGIONS_AT: usize = 8;
const REGION_BYTES: usize = 32;
const CONFIG_AT: usize = 12;

enum Reply {
    /// Sent only on request.
    Ack {
        failed: bool,
    },
    Payload(Vec<u8>, Option<OwnedFd>),
    /// The message waits until its queue has drained.
    NotYet,
}

fn number(value: u64) -> Result<Reply, Violation> {
    Ok(Reply::Payload(value.to_ne_bytes().into(), None))
}

impl Connection {
    /// Carries out a message and answers it. Returns false if it must be offered again later.
    pub(super) fn handle(&mut self, message: &mut Message, context: &mut Context) -> Result<bool, Violation> {
        let reply = self.carry_out(message, context)?;
        let socket = &self.socket.file;
        match reply {
            Reply::Ack { failed } if message.needs_reply() => {
                message.reply(socket, &u64::from(failed).to_ne_bytes(), None)?
            }
            Reply::Ack { .. } => {}
            Reply::Payload(payload, file) => {
                message.reply(socket, &payload, file.as_ref().map(AsFd::as_fd))?
            }
            Reply::NotYet => return Ok(false),
        }
        Ok(true)
    }

    /// Has the VM fetch the config again, if that is due.
    pub(super) fn announce_size(&mut self, now: Instant) {
        if self.announce_at.take_if(|at| now >= *at).is_some()
            && let Some(socket) = &self.back_channel
        {
            let _ = channel::send(socket, CONFIG_CHANGE, channel::VERSION, &[], None);
        }
    }

    fn carry_out(&mut self, message: &mut Message, context: &mut Context) -> Result<Reply, Violation> {
        match message.code() {
            GET_FEATURES => return number(blk::features(&self.terms)),
            GET_PROTOCOL_FEATURES => return number(PROTOCOL_FEATURES),
            GET_QUEUE_NUM => return number(MAX_QUEUES as u64),
            GET_MAX_MEM_SLOTS => return number(MAX_REGIONS as u64),
            GET_CONFIG => return self.get_config(message),
            GET_INFLIGHT_FD => return create_journals(message),
            SET_CONFIG => return Ok(Reply::Ack { failed: true }),
            SET_VRING_NUM | SET_VRING_BASE | GET_VRING_BASE => return self.at_rest(message, context),
            SET_LOG_BASE => return self.set_dirty_log(message),
            SET_LOG_FD => drop(self.log.notifier.replace(Some(message.take_file()?.into_eventfd()?))),
            SET_OWNER | RESET_OWNER => {}
            SET_FEATURES => {
                self.features = message.u64_at(0)?;
                let unknown = self.features & !blk::features(&self.terms);
                require(unknown == 0, "the VM needs features that the volume lacks; did read-only change?")?;
                self.log.switch(self.features & blk::LOG_ALL != 0);
            }
            SET_PROTOCOL_FEATURES => {
                require(
                    message.u64_at(0)? & !PROTOCOL_FEATURES == 0,
                    "the VM chose features that were not offered",
                )?;
            }
            SET_MEM_TABLE | ADD_MEM_REG | REM_MEM_REG => self.change_memory(message)?,
            SET_VRING_ADDR => {
                let Queue { shape, ring, .. } = self.queue(message.u32_at(0)?)?;
                (shape.descriptors, shape.used, shape.available) =
                    (message.u64_at(8)?, message.u64_at(16)?, message.u64_at(24)?);
                shape.logged_at =
                    (message.u32_at(4)? & LOG_USED != 0).then(|| message.u64_at(32)).transpose()?;
                ring.iter_mut().for_each(|ring| ring.log_at(shape.logged_at));
            }
            SET_VRING_ENABLE => {
                let index = message.u32_at(0)?;
                self.queue(index)?.disabled = message.u32_at(4)? == 0;
                self.on_kick(index as u8);
            }
            SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR => self.set_notifier(message, context.watcher)?,
            SET_BACKEND_REQ_FD => {
                let socket = message.take_file()?;
                let is_local = sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX);
                require(is_local, "the channel back to the VM is not a Unix socket")?;
                self.back_channel = Some(socket);
            }
            SET_INFLIGHT_FD => {
                let (offset, queues, entries) =
                    (message.u64_at(8)?, message.u16_at(16)?, message.u16_at(18)?);
                self.journals = Some(Rc::new(Journals::open(
                    message.take_file()?,
                    offset,
                    queues,
                    entries,
                    &self.resources.quota,
                )?));
            }
            _ => return Err(Violation::Rule("the VM sent a message for a feature that was not offered")),
        }
        Ok(Reply::Ack { failed: false })
    }

    fn get_config(&mut self, message: &Message) -> Result<Reply, Violation> {
        self.fetched_size = Some(self.terms.size);
        let (offset, len) = (message.u32_at(0)? as usize, message.u32_at(4)? as usize);
        let config = blk::config(&self.terms);
        // Cloud Hypervisor counts from 256, where the config starts in an MMIO device.
        let bytes = config.get(offset % blk::CONFIG_BYTES..).and_then(|rest| rest.get(..len));
        // An empty payload is the way to refuse.
        let payload =
            message.payload().get(..CONFIG_AT).zip(bytes).map(|(asked, bytes)| [asked, bytes].concat());
        Ok(Reply::Payload(payload.unwrap_or_default(), None))
    }

    fn set_dirty_log(&mut self, message: &mut Message) -> Result<Reply, Violation> {
        let (len, offset) = (message.u64_at(0)?, message.u64_at(8)?);
        let bitmap = Mapping::new(message.take_file()?, offset, len, &self.resources.quota)?;
        DirtyLog::check_room(&bitmap, &self.memory)?;
        self.log.set_bitmap(bitmap);
        // The specification has no reply, but QEMU waits for one.
        Ok(Reply::Payload(message.payload().into(), None))
    }

    fn change_memory(&mut self, message: &Message) -> Result<(), Violation> {
        let place = |at| -> Result<_, Violation> {
            Ok(GuestRange {
                guest: message.u64_at(at)?,
                len: message.u64_at(at + 8)?,
                process: message.u64_at(at + 16)?,
            })
        };
        let (mut memory, added) = match message.code() {
            SET_MEM_TABLE => (GuestMemory::default(), message.u32_at(0)? as usize),
            code => (GuestMemory::clone(&self.memory), usize::from(code == ADD_MEM_REG)),
        };
        if message.code() == REM_MEM_REG {
            memory.remove(place(REGIONS_AT)?)?;
        } else {
            require(message.files.len() == added, "each memory region needs one descriptor")?;
            for (file, at) in message.files.iter().zip((REGIONS_AT..).step_by(REGION_BYTES)) {
                memory.add(place(at)?, file, message.u64_at(at + 24)?, &self.resources.quota)?;
            }
        }
        self.memory = Rc::new(memory);
        for ring in self.queues.iter_mut().filter_map(|queue| queue.ring.as_mut()) {
            ring.move_to(&self.memory);
        }
        (0..self.queues.len()).for_each(|index| self.on_kick(index as u8));
        Ok(())
    }

    /// The messages that make sense only for a queue at rest.
    fn at_rest(&mut self, message: &Message, context: &mut Context) -> Result<Reply, Violation> {
        let (index, value) = (message.u32_at(0)?, message.u32_at(4)?);
        self.queue(index)?;
        if !self.stop_queue(index as u8, context) {
            return Ok(Reply::NotYet);
        }
        let queue = self.queue(index)?;
        match message.code() {
            GET_VRING_BASE => {
                return Ok(Reply::Payload([index, queue.base.into()].map(u32::to_ne_bytes).concat(), None));
            }
            SET_VRING_BASE => queue.base = value as u16,
            _ => {
                let size = u16::try_from(value).ok().filter(|size| size.is_power_of_two());
                queue.shape.size =
                    size.ok_or(Violation::Rule("a queue's size is not a power of two up to 32768"))?;
            }
        }
        Ok(Reply::Ack { failed: false })
    }

    fn set_notifier(&mut self, message: &mut Message, watcher: &Watcher) -> Result<(), Violation> {
        let value = message.u64_at(0)?;
        let file = (value & NO_FILE == 0).then(|| message.take_file()?.into_eventfd()).transpose()?;
        let index = value as u8;
        let queue = self.queue(index.into())?;
        match message.code() {
            SET_VRING_ERR => queue.error = file,
            SET_VRING_CALL => {
                queue.call = file;
                // An interrupt may have gone to the descriptor before this one.
                if queue.ring.is_some() {
                    signal(&queue.call);
                }
            }
            _ => self.start_queue(index, file, watcher)?,
        }
        Ok(())
    }

    /// Waits for no first kick: after a restart, the guest may be waiting for us.
    pub(super) fn start_queue(
        &mut self,
        index: u8,
        kick: Option<EventFd>,
        watcher: &Watcher,
    ) -> Result<(), Violation> {
        let kick = kick.ok_or(Violation::Rule("a queue's kicks need an eventfd"))?;
        let queue = &mut self.queues[usize::from(index)];
        queue.kick = Some(watcher.watch(kick, EventSource::Kick { connection: self.key, queue: index })?);
        if queue.ring.is_none() {
            let journal = self.journals.as_ref().map(|all| Journal::new(all, index.into(), queue.shape.size));
            let journal = journal.transpose()?;
            if journal.as_ref().is_some_and(|journal| !journal.bind_to(self.resources.fingerprint)) {
                let violation =
                    Violation::Rule("it was using another file; restore the volume's path and offset");
                self.break_queue(index, &violation);
                return Ok(());
            }
            let event_index = self.features & blk::EVENT_INDEX != 0;
            queue.ring =
                Some(Ring::start(queue.shape, queue.base, event_index, &self.memory, journal, &self.log)?);
            queue.halted = false;
            self.log.on_queue_started();
            // Our predecessor may have died between an answer and its interrupt.
            signal(&queue.call);
        }
        self.on_kick(index);
        Ok(())
    }

    pub(super) fn queue(&mut self, index: u32) -> Result<&mut Queue, Violation> {
        let index = index as usize;
        require(index < MAX_QUEUES, "a queue's number is above 255")?;
        self.queues.resize_with(self.queues.len().max(index + 1), Queue::default);
        Ok(&mut self.queues[index])
    }
}

fn create_journals(message: &Message) -> Result<Reply, Violation> {
    let (file, len) = Journals::create(message.u16_at(16)?, message.u16_at(18)?)?;
    let payload = [&len.to_ne_bytes(), &0u64.to_ne_bytes(), &message.payload()[16..]].concat();
    Ok(Reply::Payload(payload, Some(file)))
}
