//! Keeps the guard in `LD_PRELOAD` for every program that a command of `tranche run` starts,
//! whatever environment that program is given. Pods have `/etc/ld.so.preload`, and not this.
//!
//! This code may be called between `vfork` and `exec`, so it takes no lock.

mod folders;
mod next;

mod preload;

mod functions;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    next::look_up_all();
    folders::note_owners();
}
