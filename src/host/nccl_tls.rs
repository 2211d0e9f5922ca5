//! Guesses whether NCCL encrypts its own sockets, which it tells no plugin. Every doubt counts as yes.
//!
//! NCCL can only if it was built with TLS, and it then opens OpenSSL by name once it has a key. Python loads
//! OpenSSL too, so both signs are needed.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use elf::ElfStream;
use elf::endian::AnyEndian;

const OPENSSL: &str = "libssl.so";

/// `code` is the address of any function of NCCL's.
pub fn may_be_on(code: Option<usize>) -> bool {
    static IS_BUILT_WITHOUT: AtomicBool = AtomicBool::new(false);
    if IS_BUILT_WITHOUT.load(Relaxed) {
        return false;
    }
    let Ok(maps) = std::fs::read("/proc/self/maps") else { return true };
    let maps = String::from_utf8_lossy(&maps);
    // Wheels rename their copy, as in libssl-1a2b.so.3.
    if !maps.contains("/libssl") {
        return false;
    }
    let image = code.and_then(|code| maps.lines().find_map(|line| file_mapped_at(line, code)));
    let is_built_without = image.and_then(names_openssl) == Some(false);
    IS_BUILT_WITHOUT.store(is_built_without, Relaxed);
    !is_built_without
}

fn file_mapped_at(line: &str, address: usize) -> Option<&str> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    line.find('/').filter(|_| range.contains(&address)).map(|at| &line[at..])
}

/// Reads only its constants and the names that it links to, since the rest is hundreds of megabytes of GPU code.
fn names_openssl(path: &str) -> Option<bool> {
    let mut image = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let mut has_name = |section| {
        let header = *image.section_header_by_name(section).ok()??;
        Some(memchr::memmem::find(image.section_data(&header).ok()?.0, OPENSSL.as_bytes()).is_some())
    };
    Some(has_name(".dynstr")? || has_name(".rodata")?)
}
