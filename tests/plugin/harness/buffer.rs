//! Memory to lend to the plugin, and the messages that go in it.

use std::ffi::c_void;
use std::sync::LazyLock;

/// What a buffer holds where no message belongs.
const POISON: u8 = 0xa5;
/// A multiple of every page size.
const GUARD: usize = 64 << 10;
const BLOCK: usize = 64 << 10;
/// Blocks start at this many places in the noise; a prime, so that neighbours never agree.
const STARTS: u64 = 65_521;

const COMPRESSIBLE_RUN: usize = 24 << 10;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; BLOCK + STARTS as usize];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    // So that half of each message compresses, for a rank that is told to try.
    noise.chunks_mut(COMPRESSIBLE_RUN).step_by(2).flatten().for_each(|byte| *byte &= 1);
    noise
});
static POISONED: [u8; BLOCK] = [POISON; _];

/// The blocks of a message, without end.
fn message(number: u64) -> impl Iterator<Item = &'static [u8]> {
    (0..).map(move |block| &NOISE[((number * 7919 + block * 257) % STARTS) as usize..][..BLOCK])
}

/// It ends at a guard page and becomes `PROT_NONE` when dropped, so a stray access is a crash.
pub struct Buffer {
    start: *mut u8,
    pub size: usize,
}

impl Buffer {
    pub fn new(size: usize) -> Self {
        let (length, flags) = (size.next_multiple_of(GUARD), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, of which all but the guard is opened.
        let start = unsafe {
            let pages = libc::mmap(std::ptr::null_mut(), length + GUARD, libc::PROT_NONE, flags, -1, 0);
            // qemu 7.2 refuses to protect an empty range.
            assert!(length == 0 || libc::mprotect(pages, length, libc::PROT_READ | libc::PROT_WRITE) == 0);
            pages.cast::<u8>().add(length - size)
        };
        let mut buffer = Self { start, size };
        buffer.poison();
        buffer
    }

    pub fn holding(number: u64, size: usize) -> Self {
        let mut buffer = Self::new(size);
        buffer.write(number, size);
        buffer
    }

    pub fn pointer(&self) -> *mut c_void {
        self.start.cast()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is open until the drop, and tests look only while it is not lent.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.size) }
    }

    pub fn poison(&mut self) {
        self.bytes().fill(POISON);
    }

    pub fn write(&mut self, number: u64, size: usize) {
        for (place, block) in self.bytes()[..size].chunks_mut(BLOCK).zip(message(number)) {
            place.copy_from_slice(&block[..place.len()]);
        }
    }

    /// Checks that it holds that message, and nothing after it.
    #[track_caller]
    pub fn assert_holds(&mut self, number: u64, size: usize) {
        let (received, rest) = self.bytes().split_at(size);
        let whole = received.chunks(BLOCK).zip(message(number)).all(|(part, block)| block.starts_with(part));
        assert!(whole, "message {number} of {size} bytes is damaged");
        assert!(
            rest.chunks(BLOCK).all(|part| POISONED.starts_with(part)),
            "bytes were written where no message belongs"
        );
    }

    #[track_caller]
    pub fn assert_untouched(&mut self) {
        self.assert_holds(0, 0);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let length = self.size.next_multiple_of(GUARD);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: it replaces this buffer's own pages, and keeps their addresses from being reused.
        unsafe {
            libc::mmap(self.start.sub(length - self.size).cast(), length, libc::PROT_NONE, flags, -1, 0)
        };
    }
}
