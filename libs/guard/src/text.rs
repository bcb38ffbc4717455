//! Text built on the stack.

use core::{ffi::CStr, fmt};

/// Up to `N - 1` bytes and a NUL. What does not fit is dropped, and remembered.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    length: usize,
    is_truncated: bool,
}

impl<const N: usize> Text<N> {
    fn new() -> Self {
        Self {
            bytes: [0; N],
            length: 0,
            is_truncated: false,
        }
    }

    pub fn format(text: fmt::Arguments<'_>) -> Self {
        let mut this = Self::new();
        let _ = fmt::write(&mut this, text);
        this
    }

    pub fn concat(parts: &[&[u8]]) -> Self {
        let mut this = Self::new();
        for part in parts {
            this.push(part);
        }
        this
    }

    fn push(&mut self, more: &[u8]) {
        let room = self.bytes.get_mut(self.length..N - 1).unwrap_or_default();
        self.is_truncated |= more.len() > room.len();
        self.length += more.len().min(room.len());
        for (target, byte) in room.iter_mut().zip(more) {
            *target = *byte;
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }

    /// The text as a path, unless it was cut short.
    pub fn as_c_str(&self) -> Option<&CStr> {
        let with_nul = self
            .bytes
            .get(..self.length.checked_add(1)?)
            .filter(|_| !self.is_truncated)?;
        if self.as_bytes().iter().min() == Some(&0) {
            return None;
        }
        // SAFETY: bytes past `length` are never written, and there is no NUL before.
        Some(unsafe { CStr::from_bytes_with_nul_unchecked(with_nul) })
    }
}

impl<const N: usize> fmt::Write for Text<N> {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.push(more.as_bytes());
        Ok(())
    }
}
