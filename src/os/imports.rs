//! Changes which function one loaded library reaches under an imported name. No other library is affected.
//!
//! The dynamic linker writes each import's address into a table in the library. This module overwrites that entry.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ops::Range,
    slice,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The relocation types that hold a function's plain address: `GLOB_DAT` and `JUMP_SLOT`.
const ADDRESS_SLOTS: &[u32] = match () {
    _ if cfg!(target_arch = "x86_64") => &[6, 7],
    _ if cfg!(target_arch = "aarch64") => &[1025, 1026],
    _ => &[],
};

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    _addend: isize,
}

struct Library {
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

/// Makes the library that is mapped at `address` call `replacement` for `name`. Returns whether that succeeded.
///
/// # Safety
/// The library stays loaded, and `replacement` is a function that can stand for `name` for ever.
pub unsafe fn redirect(address: *const c_void, name: &CStr, replacement: *const c_void) -> bool {
    let Some(library) = Library::at(address.addr()).filter(|_| !ADDRESS_SLOTS.is_empty()) else { return false };
    // SAFETY: the library is loaded, and each slot is one of its own that holds this function's address.
    unsafe {
        let slots = library.slots(name).unwrap_or_default();
        !slots.is_empty() && slots.into_iter().all(|slot| library.write(slot, replacement as usize))
    }
}

impl Library {
    fn at(address: usize) -> Option<Self> {
        unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
            // SAFETY: the loader describes one library, and `all` is the vector below.
            unsafe {
                let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()).to_vec();
                (*all.cast::<Vec<Library>>()).push(Library { base: (*info).dlpi_addr as usize, segments });
            }
            0
        }
        let mut all: Vec<Self> = Vec::new();
        // SAFETY: `visit` gets the vector that it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut all).cast()) };
        all.into_iter().find(|library| library.ranges(libc::PT_LOAD).any(|range| range.contains(&address)))
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    /// Returns the addresses of the table entries in which the library keeps the address of `name`.
    ///
    /// # Safety
    /// The library is loaded.
    unsafe fn slots(&self, name: &CStr) -> Option<Vec<usize>> {
        let dynamic = self.ranges(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is pairs of a tag and a value.
        let entries = unsafe { slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / 16) };
        let value = |tag| entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|e| e[1]);
        // glibc makes these addresses absolute at load, and musl leaves them relative.
        let address = |tag| value(tag).map(|value| if value < self.base { self.base + value } else { value });
        let symbols = address(DT_SYMTAB)? as *const Elf64_Sym;
        let names = address(DT_STRTAB)? as *const c_char;
        let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter().filter_map(|(start, size)| {
            let start = address(start)? as *const Relocation;
            let count = value(size)? / size_of::<Relocation>();
            // SAFETY: the loader has read the same table.
            Some(unsafe { slice::from_raw_parts(start, count) })
        });
        let is_wanted = |relocation: &&Relocation| {
            // SAFETY: a relocation of these types names a symbol, and a symbol names a string.
            ADDRESS_SLOTS.contains(&relocation.kind)
                && unsafe { CStr::from_ptr(names.add((*symbols.add(relocation.symbol as usize)).st_name as usize)) }
                    == name
        };
        Some(tables.flatten().filter(is_wanted).map(|relocation| self.base + relocation.offset).collect())
    }

    /// # Safety
    /// `slot` is one of [`slots`](Self::slots), and `value` suits it.
    unsafe fn write(&self, slot: usize, value: usize) -> bool {
        // SAFETY: the page holds only data, and gets back the protection that the loader gave it.
        unsafe {
            let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = |address: usize| address / size * size;
            let is_sealed =
                self.ranges(libc::PT_GNU_RELRO).any(|range| (page(range.start)..page(range.end)).contains(&slot));
            let protect = |access| !is_sealed || libc::mprotect(page(slot) as *mut c_void, size, access) == 0;
            protect(libc::PROT_READ | libc::PROT_WRITE) && {
                AtomicUsize::from_ptr(slot as *mut usize).store(value, SeqCst);
                protect(libc::PROT_READ)
            }
        }
    }
}
