//! What can go wrong, and each thread's last message.

use std::{
    cell::RefCell,
    ffi::{CStr, c_char},
    fmt::Display,
    io::{self, Write},
};

/// It is two words with no destructor, because every allocation passes it around.
///
/// To show one to a user, call `cuda::describe`, which also looks up the name of a CUDA error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("out of GPU memory")]
    OutOfMemory,
    #[error("out of host memory, which the allocator needs for its records of GPU memory")]
    OutOfHostMemory,
    #[error(
        "{0:#x} is not the start of a live block: it was freed already, or did not come from \
         Tranche's allocator"
    )]
    NotABlock(u64),
    /// The driver's function, and the code that it returned.
    #[error("{0} failed with CUDA error {1}")]
    Cuda(&'static &'static str, u32),
    /// Its text is this thread's last message.
    #[error("{}", last_message())]
    WithMessage(Status),
}

/// The kinds of error that the C ABI tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Invalid,
    OutOfMemory,
    NoDriver,
    NotABlock,
    Unsupported,
    Cuda,
    Internal,
}

pub type Result<T> = std::result::Result<T, Error>;

/// A longer message is cut short.
const MESSAGE_SIZE: usize = 1024;

thread_local! {
    /// It ends with a null. It takes no host memory, so that it can say when there is none.
    static LAST_MESSAGE: RefCell<[u8; MESSAGE_SIZE]> = const { RefCell::new([0; MESSAGE_SIZE]) };
}

impl Status {
    /// An error with a message of its own, which becomes this thread's last.
    #[cold]
    pub fn with_message(self, message: impl Display) -> Error {
        set_last_message(message);
        Error::WithMessage(self)
    }
}

impl Error {
    pub fn status(self) -> Status {
        match self {
            Self::OutOfMemory | Self::OutOfHostMemory => Status::OutOfMemory,
            Self::NotABlock(_) => Status::NotABlock,
            Self::Cuda(..) => Status::Cuda,
            Self::WithMessage(status) => status,
        }
    }
}

impl From<tranche_heap::Error> for Error {
    #[inline]
    fn from(error: tranche_heap::Error) -> Self {
        match error {
            tranche_heap::Error::OutOfMemory => Self::OutOfMemory,
            tranche_heap::Error::OutOfHostMemory => Self::OutOfHostMemory,
            tranche_heap::Error::NotABlock(address) => Self::NotABlock(address),
        }
    }
}

pub fn set_last_message(message: impl Display) {
    let mut text = [0; MESSAGE_SIZE];
    let _ = write!(&mut text[..MESSAGE_SIZE - 1], "{message}");
    LAST_MESSAGE.set(text);
}

/// This thread's last message, which stays valid until its next error.
pub fn last_message_ptr() -> *const c_char {
    LAST_MESSAGE.with(|last| last.as_ptr().cast_const().cast())
}

fn last_message() -> String {
    LAST_MESSAGE.with_borrow(|last| {
        let text = CStr::from_bytes_until_nul(last).unwrap_or_default();
        text.to_string_lossy().into_owned()
    })
}

/// Writes a line on standard error. `eprintln!` would panic if that were closed.
pub fn warn(message: impl Display) {
    let _ = io::stderr().write_all(format!("tranche: {message}\n").as_bytes());
}
