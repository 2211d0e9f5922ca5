//! A caller's buffer.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Release};

use crate::protocol::Region;

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    start: *mut u8,
    size: usize,
    is_polled: bool,
}

// SAFETY: the memory is lent to the comm, not to a thread.
unsafe impl Send for Buffer {}

impl Buffer {
    /// # Safety
    /// The memory must stay valid, and be left alone by this process's other code, until the
    /// request that it is posted with is done or abandoned.
    pub unsafe fn new(start: *mut u8, size: usize) -> Self {
        Self { start, size, is_polled: false }
    }

    /// See [`Region::is_polled`].
    pub(crate) fn polled(self, is_polled: bool) -> Self {
        Self { is_polled, ..self }
    }

    pub fn iovec(&self, bytes: &Range<usize>) -> libc::iovec {
        libc::iovec { iov_base: self.at(bytes).cast(), iov_len: bytes.len() }
    }

    /// Never null, though an empty buffer may be.
    fn at(&self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.size);
        if bytes.is_empty() { std::ptr::dangling_mut() } else { self.start.wrapping_add(bytes.start) }
    }
}

impl Region for Buffer {
    fn size(&self) -> usize {
        self.size
    }

    fn read<T>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the range is checked, and the core reads it only while its send is pinned.
        read(unsafe { std::slice::from_raw_parts(self.at(&bytes), bytes.len()) })
    }

    fn modify<T>(&self, bytes: Range<usize>, modify: impl FnOnce(&mut [u8]) -> T) -> T {
        assert!(!self.is_polled);
        // SAFETY: the range is checked, and the core gives it to one thread while its receive is pinned.
        modify(unsafe { std::slice::from_raw_parts_mut(self.at(&bytes), bytes.len()) })
    }

    /// `memcpy` stores in any order, so a GPU that polls for a flag could see it before its data.
    fn write(&self, offset: usize, bytes: &[u8]) {
        if !self.is_polled {
            return self.modify(offset..offset + bytes.len(), |place| place.copy_from_slice(bytes));
        }
        let mut to = self.at(&(offset..offset + bytes.len()));
        let (head, rest) = bytes.split_at(to.align_offset(size_of::<u64>()).min(bytes.len()));
        let (words, tail) = rest.as_chunks();
        let store_bytes = |to: *mut u8, bytes: &[u8]| {
            for (at, &byte) in bytes.iter().enumerate() {
                // SAFETY: within the range checked above, of a request that is pending.
                unsafe { AtomicU8::from_ptr(to.add(at)) }.store(byte, Release);
            }
        };
        store_bytes(to, head);
        to = to.wrapping_add(head.len());
        for (at, &word) in words.iter().enumerate() {
            // SAFETY: as above, and `head` has brought the pointer to a word boundary.
            unsafe { AtomicU64::from_ptr(to.cast::<u64>().add(at)) }.store(u64::from_ne_bytes(word), Release);
        }
        store_bytes(to.wrapping_add(size_of_val(words)), tail);
    }

    fn is_polled(&self) -> bool {
        self.is_polled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_at_any_alignment_touches_only_its_bytes() {
        for (offset, len) in (0..9).flat_map(|offset| (0..26).map(move |len| (offset, len))) {
            let (mut memory, mut expected) = ([0xEE; 40], [0xEE; 40]);
            let bytes: Vec<u8> = (0..len).collect();
            // SAFETY: `memory` outlives the write.
            unsafe { Buffer::new(memory.as_mut_ptr(), memory.len()) }.polled(true).write(offset, &bytes);
            expected[offset..][..bytes.len()].copy_from_slice(&bytes);
            assert_eq!(memory, expected);
        }
    }
}
