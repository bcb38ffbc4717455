//! What can go wrong, with the status that the C ABI gives for it.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
    fmt::Display,
    io::{self, Write},
};

use crate::cuda;

/// It has no destructor, because the fast path passes it around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("out of GPU memory")]
    OutOfMemory,
    #[error(
        "{0:#x} is not the start of a live block: it was freed already, or is not from the pool"
    )]
    NotABlock(u64),
    /// The call, and what it gave.
    #[error("{0} failed with {name}", name = cuda::error_name(*.1))]
    Cuda(&'static str, u32),
    /// Its message is this thread's last.
    #[error("{}", LAST.try_with(|last| last.borrow().to_string_lossy().into_owned()).unwrap_or_default())]
    Said(Status),
}

/// `enum tranche_status`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Invalid = 1,
    OutOfMemory = 2,
    NoDriver = 3,
    NotABlock = 4,
    Unsupported = 5,
    Cuda = 6,
    Internal = 7,
}

pub type Result<T> = std::result::Result<T, Error>;

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

impl Status {
    /// An error with a message of its own.
    #[cold]
    pub fn because(self, message: impl Display) -> Error {
        let text = CString::new(message.to_string().replace('\0', "")).unwrap_or_default();
        // A thread that is ending has nowhere to keep it.
        let _ = LAST.try_with(|last| last.replace(text));
        Error::Said(self)
    }
}

impl Error {
    pub fn status(self) -> Status {
        match self {
            Self::OutOfMemory => Status::OutOfMemory,
            Self::NotABlock(_) => Status::NotABlock,
            Self::Cuda(..) => Status::Cuda,
            Self::Said(status) => status,
        }
    }

    /// Makes this the thread's last error, and gives its status.
    #[cold]
    pub fn report(self) -> c_int {
        self.status().because(self).status() as c_int
    }
}

/// This thread's last message, which lasts until its next error.
pub fn last_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

/// Writes a line on standard error. `eprintln!` would panic if that were closed.
pub fn warn(message: impl Display) {
    let _ = io::stderr().write_all(format!("tranche: {message}\n").as_bytes());
}
