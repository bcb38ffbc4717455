//! The parts of the ELF format that [`crate::loader`] reads, from `elf.h`.

pub const PT_LOAD: u32 = 1;
pub const PT_DYNAMIC: u32 = 2;
pub const PT_GNU_RELRO: u32 = 0x6474_E552;
pub const PF_X: u32 = 1;
pub const PF_W: u32 = 2;
pub const DT_PLTRELSZ: usize = 2;
pub const DT_STRTAB: usize = 5;
pub const DT_SYMTAB: usize = 6;
pub const DT_RELA: usize = 7;
pub const DT_RELASZ: usize = 8;
pub const DT_JMPREL: usize = 23;
pub const DT_GNU_HASH: usize = 0x6FFF_FEF5;
pub const DT_VERSYM: usize = 0x6FFF_FFF0;
pub const DT_RELACOUNT: usize = 0x6FFF_FFF9;
/// `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`
pub const IMPORT_KINDS: [u32; 2] = [6, 7];
pub const STT_FUNC: u8 = 2;
pub const SHN_UNDEF: u16 = 0;
pub const VERSYM_HIDDEN: u16 = 0x8000;

/// `Elf64_Phdr`
#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    _offset: usize,
    pub start: usize,
    _file: [usize; 2],
    pub size: usize,
    _alignment: usize,
}

/// `Elf64_Sym`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Symbol {
    pub name: u32,
    pub info: u8,
    _visibility: u8,
    pub section: u16,
    pub value: usize,
    _size: usize,
}

/// `Elf64_Rela`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Relocation {
    pub offset: usize,
    pub kind: u32,
    pub symbol: u32,
    _addend: usize,
}

const _: () = assert!(
    size_of::<Segment>() == 56 && size_of::<Symbol>() == 24 && size_of::<Relocation>() == 24
);
