//! The `ptrace` requests. All but [`Tracee::seize`] and [`Tracee::interrupt`] need a stopped thread.

use std::io;

use super::calls::Call;

/// As in the kernel's `user_regs_struct` for x86-64.
#[derive(Clone, Copy)]
pub struct Registers([u64; 27]);

impl Registers {
    const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
    const RESULT: usize = 10;
    const NUMBER: usize = 15;
    const POINTER: usize = 16;
    const CODE_SEGMENT: usize = 17;
    const CALL_INSTRUCTION_BYTES: u64 = 2;

    /// The call that the thread is entering or leaving. `None` if it was stopped in its own code.
    pub fn call(&self) -> Option<Call> {
        let number = self.0[Self::NUMBER];
        let is_native = self.0[Self::CODE_SEGMENT] == 0x33;
        (is_native && number as i64 >= 0)
            .then(|| Call { number, arguments: Self::ARGUMENTS.map(|at| self.0[at]) })
    }

    pub fn result(&self) -> i64 {
        self.0[Self::RESULT] as i64
    }

    pub fn with_result(mut self, result: i64) -> Registers {
        self.0[Self::RESULT] = result as u64;
        self
    }

    pub fn with_first_argument(mut self, argument: u64) -> Registers {
        self.0[Self::ARGUMENTS[0]] = argument;
        self
    }

    /// From those at the exit of a call: those that make `call` by the same instruction.
    pub fn before(mut self, call: &Call) -> Registers {
        self.0[Self::POINTER] = self.0[Self::POINTER].wrapping_sub(Self::CALL_INSTRUCTION_BYTES);
        self.0[Self::RESULT] = call.number;
        Self::ARGUMENTS.into_iter().zip(call.arguments).for_each(|(at, value)| self.0[at] = value);
        self
    }
}

/// Why a thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Interrupted,
    /// At the entry or the exit of one.
    Call,
    /// It is about to take this signal.
    Signal(i32),
    /// Job control stops its process.
    Group,
}

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

impl Tracee {
    const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD;

    /// Waits for a stop of a thread that this thread traces, or for a signal. It never collects an exit,
    /// which is the parent's to hear.
    pub fn next_stop() -> io::Result<(Tracee, Stop)> {
        let flags = libc::WSTOPPED | libc::__WALL | libc::__WNOTHREAD;
        // SAFETY: `info` is ours, valid when zeroed, and outlives the call that fills it.
        let (thread, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            if libc::waitid(libc::P_ALL, 0, &mut info, flags) != 0 {
                return Err(io::Error::last_os_error());
            }
            (info.si_pid(), info.si_status())
        };
        let stop = match (status >> 8, status & 0xff) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Call,
            (0, signal) => Stop::Signal(signal),
            (_, libc::SIGTRAP) => Stop::Interrupted,
            _ => Stop::Group,
        };
        Ok((Tracee(thread), stop))
    }

    /// Does not disturb it.
    pub fn seize(self) -> io::Result<()> {
        self.request(libc::PTRACE_SEIZE as _, Self::OPTIONS as usize)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT as _, 0)
    }

    /// Lets it run to its next entry or exit of a call.
    pub fn step(self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_SYSCALL as _, signal as usize)
    }

    /// Lets it run to its next signal.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_CONT as _, signal as usize)
    }

    pub fn detach(self) -> io::Result<()> {
        self.request(libc::PTRACE_DETACH as _, 0)
    }

    /// Whether the kernel kills it if we die.
    pub fn set_dies_with_us(self, dies_with_us: bool) -> io::Result<()> {
        let options = Self::OPTIONS | if dies_with_us { libc::PTRACE_O_EXITKILL } else { 0 };
        self.request(libc::PTRACE_SETOPTIONS as _, options as usize)
    }

    pub fn registers(self) -> io::Result<Registers> {
        const GET: libc::c_long = 12;
        let mut registers = Registers([0; 27]);
        self.request(GET, registers.0.as_mut_ptr() as usize).map(|()| registers)
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        const SET: libc::c_long = 13;
        self.request(SET, registers.0.as_ptr() as usize)
    }

    /// Eight bytes of its memory.
    pub fn peek(self, address: u64) -> Option<u64> {
        let mut word = 0_u64;
        self.request_at(libc::PTRACE_PEEKDATA as _, address as usize, &raw mut word as usize).ok()?;
        Some(word)
    }

    fn request(self, request: libc::c_long, data: usize) -> io::Result<()> {
        self.request_at(request, 0, data)
    }

    fn request_at(self, request: libc::c_long, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: `data` is a plain number, or the address of the caller's own value of the size that the
        // request fills or reads, which outlives the call.
        match unsafe { libc::syscall(libc::SYS_ptrace, request, self.0 as libc::c_long, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
