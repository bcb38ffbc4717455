//! Diverts the driver's ioctls from the kernel to the simulated driver.

use std::{io, mem, ptr, sync::Once};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int};

use crate::{driver, raw::Raw};

/// Makes sure that this thread's next ioctl of type `F` reaches the simulated driver.
pub fn arm() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(install);
    // SAFETY: the set is emptied before use.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGSYS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
}

fn install() {
    let step = |code: u32, k, skip| libc::sock_filter {
        code: code.try_into().unwrap(),
        jt: 0,
        jf: skip,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0), // the system call
        step(BPF_JMP | BPF_JEQ | BPF_K, 16, 6),
        step(BPF_LD | BPF_W | BPF_ABS, 24, 0), // its second argument
        libc::sock_filter {
            jt: 3,
            ..step(BPF_JMP | BPF_JEQ | BPF_K, 0x3000_0001, 0)
        }, // to start UVM
        libc::sock_filter {
            jt: 2,
            ..step(BPF_JMP | BPF_JEQ | BPF_K, 72, 0)
        }, // for managed memory
        step(BPF_ALU | BPF_AND | BPF_K, 0xC000_FF00, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0xC000_4600, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_TRAP, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len().try_into().unwrap(),
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: zeroes are a valid `sigaction`, the handler has the signature that `SA_SIGINFO` calls
    // for, and the program outlives the call that copies it.
    let status = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_trap as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSYS, &action, ptr::null_mut());
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_TSYNC,
            &program,
        )
    };
    assert_eq!(
        status,
        0,
        "the simulated GPU needs seccomp: {}",
        io::Error::last_os_error()
    );
}

/// Runs in place of the system call, so it may do whatever an ordinary function may.
extern "C" fn on_trap(_: c_int, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes the interrupted thread's context.
    let registers = unsafe { &mut (*context).uc_mcontext.gregs };
    let word = |register: c_int| {
        usize::from_ne_bytes(registers[register.unsigned_abs() as usize].to_ne_bytes())
    };
    let (request, address) = (word(libc::REG_RSI), word(libc::REG_RDX));
    // SAFETY: the request's size describes the argument.
    let argument = unsafe { Raw::new(address) };
    let result = match address {
        ..4096 => Err(libc::EFAULT),
        _ => driver::ioctl(request & 0xFF, request >> 16 & 0x3FFF, argument),
    };
    registers[libc::REG_RAX as usize] = result.map_or_else(|errno| -i64::from(errno), |()| 0);
}
