//! Says something before a fatal signal ends the process. Nothing that the handler calls may allocate or wait.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

const FATAL_SIGNALS: [(c_int, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGTRAP, "SIGTRAP"),
];
const LINE_BYTES: usize = 1536;
/// Rust's own signal stack has little room beyond the registers of a CPU with wide vectors.
const STACK_BYTES: usize = 64 << 10;

/// Writes a line about the named signal.
type Describe = Box<dyn Fn(&str, &mut &mut [u8]) + Send + Sync>;

static DESCRIBE: OnceLock<Describe> = OnceLock::new();

/// From now on, a crash writes the line that `describe` makes to standard error. The signal then ends the process.
pub fn report_crashes(describe: impl Fn(&str, &mut &mut [u8]) + Send + Sync + 'static) {
    _ = DESCRIBE.set(Box::new(describe));
    for (signal, _) in FATAL_SIGNALS {
        // SAFETY: zeros are a valid action, and the handler does only what is safe in one.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_crash as extern "C" fn(c_int) as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

extern "C" fn on_crash(signal: c_int) {
    static HAS_CRASHED: AtomicBool = AtomicBool::new(false);
    if HAS_CRASHED.swap(true, Ordering::Relaxed) {
        // A step's threads often crash together. The first must get to write its line.
        // SAFETY: it has no preconditions, and is allowed in a handler.
        unsafe { libc::sleep(1) };
    } else if let Some(describe) = DESCRIBE.get() {
        let name = FATAL_SIGNALS.iter().find(|(number, _)| *number == signal).map_or("", |(_, name)| name);
        let mut line = [0; LINE_BYTES];
        let mut unused = &mut line[..];
        describe(name, &mut unused);
        let length = LINE_BYTES - unused.len();
        // SAFETY: the bytes are those of `line`. Rust's `stderr` takes a lock that another thread may hold.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length) };
    }
    // SAFETY: both are allowed in a handler. The signal is delivered once it returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// The calling thread's name, padded with zeros. Threads that it starts inherit it, unless they are given one.
pub fn thread_name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: it writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// Until it is dropped, the calling thread can report even the overflow of its own stack.
pub struct SignalStack {
    previous: libc::stack_t,
    _memory: Vec<u8>,
}

impl SignalStack {
    pub fn install() -> Self {
        let mut memory = Vec::<u8>::with_capacity(STACK_BYTES);
        let stack = libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags: 0, ss_size: STACK_BYTES };
        let mut previous = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: the memory lives until `drop` has put the previous stack back, which it does on this thread.
        unsafe { libc::sigaltstack(&stack, &mut previous) };
        Self { previous, _memory: memory }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: this is what the thread had before.
        unsafe { libc::sigaltstack(&self.previous, ptr::null_mut()) };
    }
}
