//! Compiles an ordered list of rules into a seccomp filter.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long, seccomp_data,
    sock_filter,
};

/// This build's `AUDIT_ARCH` value, if the sandbox supports its architecture. All three supported ones are 64-bit and
/// little-endian, which the other modules rely on.
pub(super) const ARCHITECTURE: Option<u32> = if cfg!(any(target_endian = "big", target_pointer_width = "32")) {
    None
} else if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(target_arch = "aarch64") {
    Some(0xc000_00b7)
} else if cfg!(target_arch = "riscv64") {
    Some(0xc000_00f3)
} else {
    None
};

/// The number of `setxattrat`. It and all later system calls fail with `ENOSYS`, so that a newer kernel offers no new
/// way out of the sandbox. That also covers x86-64's x32 interface, whose numbers are higher.
const FIRST_UNKNOWN_CALL: u32 = 463;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Allow,
    /// Returns this error without running the call.
    Fail(c_int),
    /// Returns success without running the call.
    FakeSuccess,
    /// Waits for the supervisor's answer.
    Supervise,
}

/// A rule for one system call. The first rule that matches decides, and a call that matches none is allowed.
pub(super) struct Rule {
    syscall: c_long,
    conditions: Vec<Condition>,
    action: Action,
}

/// A test of 32 bits of an argument. For an `int` those are the low bits, since the kernel ignores the rest.
struct Condition {
    /// Where the bits are, in bytes from the first argument.
    offset: usize,
    mask: u32,
    value: u32,
}

impl Rule {
    pub(super) fn new(syscall: c_long, action: Action) -> Self {
        Self { syscall, conditions: Vec::new(), action }
    }

    /// Narrows the rule to calls whose argument at this index has this value.
    pub(super) fn when(self, argument: usize, value: c_int) -> Self {
        self.when_masked(argument, !0, value)
    }

    /// Like [`Rule::when`], but compares only the bits of `mask`.
    pub(super) fn when_masked(mut self, argument: usize, mask: c_int, value: c_int) -> Self {
        let offset = argument * size_of::<u64>();
        self.conditions.push(Condition { offset, mask: mask.cast_unsigned(), value: value.cast_unsigned() });
        self
    }

    /// Narrows the rule to calls whose argument at this index is a null pointer, in all of its 64 bits.
    pub(super) fn when_null(mut self, argument: usize) -> Self {
        let offset = argument * size_of::<u64>() + size_of::<u32>();
        self.conditions.push(Condition { offset, mask: !0, value: 0 });
        self.when(argument, 0)
    }
}

pub(super) fn compile(rules: &[Rule]) -> Vec<sock_filter> {
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        jump(BPF_JEQ, ARCHITECTURE.unwrap_or_default(), 1, 0),
        statement(BPF_RET | BPF_K, libc::SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
        jump(BPF_JGE, FIRST_UNKNOWN_CALL, 0, 1),
        return_action(Action::Fail(libc::ENOSYS)),
    ];

    for rule in rules {
        // A comparison that fails skips the rest of its rule: three instructions for each condition, and the action.
        let rest = |conditions: usize| (3 * conditions + 1) as u8;
        program.push(load(offset_of!(seccomp_data, nr)));
        program.push(jump(BPF_JEQ, rule.syscall as u32, 0, rest(rule.conditions.len())));
        for (index, condition) in rule.conditions.iter().enumerate() {
            program.push(load(offset_of!(seccomp_data, args) + condition.offset));
            program.push(statement(BPF_ALU | BPF_AND | BPF_K, condition.mask));
            program.push(jump(BPF_JEQ, condition.value, 0, rest(rule.conditions.len() - index - 1)));
        }
        program.push(return_action(rule.action));
    }

    program.push(return_action(Action::Allow));
    program
}

fn return_action(action: Action) -> sock_filter {
    let verdict = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(error) => libc::SECCOMP_RET_ERRNO | error.cast_unsigned(),
        Action::FakeSuccess => libc::SECCOMP_RET_ERRNO,
        Action::Supervise => libc::SECCOMP_RET_USER_NOTIF,
    };
    statement(BPF_RET | BPF_K, verdict)
}

fn load(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

fn statement(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}

fn jump(comparison: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | comparison | BPF_K) as u16, jt: skip_if_true, jf: skip_if_false, k: operand }
}
