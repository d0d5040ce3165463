//! The sandbox in a node whose own system calls are restricted, as they are in a container.

use std::ffi::{c_int, c_ulong};

use super::*;

/// The numbers of system calls.
struct Calls {
    seccomp: u32,
    /// `ptrace`, `process_vm_readv`, `process_vm_writev`, `unshare` and `setns`.
    privileged: [u32; 5],
}

const CALLS: Calls = if cfg!(target_arch = "x86_64") {
    Calls { seccomp: 317, privileged: [101, 310, 311, 272, 308] }
} else {
    Calls { seccomp: 277, privileged: [117, 270, 271, 97, 268] }
};
const PIDFD_GETFD: u32 = 438;
const LANDLOCK_CREATE_RULESET: u32 = 444;

/// A `sock_filter`: the operation, the two jumps and the operand.
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

/// A `sock_fprog`.
#[repr(C)]
struct Program(u16, *const Instruction);

unsafe extern "C" {
    fn prctl(option: c_int, ...) -> c_int;
}

/// Takes all capabilities from this thread and what it starts, and makes some calls fail with `EPERM`.
fn restrict_this_thread(refused: &[u32]) {
    const PR_SET_SECCOMP: c_int = 22;
    const SECCOMP_MODE_FILTER: c_ulong = 2;
    const LOAD_CALL: Instruction = Instruction(0x20, 0, 0, 0);
    const REFUSE: Instruction = Instruction(0x06, 0, 0, 0x0005_0001);
    const ALLOW: Instruction = Instruction(0x06, 0, 0, 0x7fff_0000);
    let skip_next_unless = |call: u32| Instruction(0x15, 0, 1, call);

    let none = rustix::thread::CapabilitySet::empty();
    let sets = rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets).unwrap();
    rustix::thread::set_no_new_privs(true).unwrap();
    let mut filter = vec![LOAD_CALL];
    filter.extend(refused.iter().flat_map(|call| [skip_next_unless(*call), REFUSE]));
    filter.push(ALLOW);
    let program = Program(filter.len() as u16, filter.as_ptr());
    // SAFETY: `program` describes a live vector, which the kernel only reads.
    assert_eq!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) }, 0);
}

/// A guarded template on a node that cannot make these calls.
async fn restricted(refused: Vec<u32>) -> Sandboxes {
    let mut sandboxes = Sandboxes::start(&[("s", "network = true")], &[]).await;
    sandboxes.app.node.end(Signal::TERM).await;
    let database = sandboxes.app.database.url();
    let templates = path_of(&sandboxes.templates).to_owned();
    let runtime = tokio::runtime::Handle::current();
    // A thread keeps its restrictions, so it must not be one that the runtime uses again.
    let thread = std::thread::spawn(move || {
        restrict_this_thread(&refused);
        runtime.block_on(Node::start(&database, &[("TOOLWAY_TEMPLATES", &templates)]))
    });
    sandboxes.app.node = tokio::task::spawn_blocking(|| thread.join().unwrap()).await.unwrap();
    sandboxes.app.api = sandboxes.app.api.at(&sandboxes.app.node.url);
    sandboxes
}

#[tokio::test]
async fn the_guard_needs_no_capability_namespace_or_ptrace_call() {
    let sandboxes = restricted([&CALLS.privileged[..], &[PIDFD_GETFD]].concat()).await;
    let open = Greeter::start("127.0.0.1:0").await;
    let closed = Greeter::start("127.0.0.2:0").await;
    assert_eq!(sandboxes.attempt("s", "tcp", open.at("localhost.")).await, "127.0.0.1");
    assert_eq!(sandboxes.attempt("s", "tcp", closed.address).await, DENIED);
}

#[tokio::test]
async fn a_template_that_cannot_be_confined_is_refused_with_the_cause() {
    for (refused, cause) in [(LANDLOCK_CREATE_RULESET, "Landlock"), (CALLS.seccomp, "seccomp user notification")] {
        let sandboxes = restricted(vec![refused]).await;
        let problem = sandboxes.app.call("s.inspect", "").await.problem(502, "upstream_unavailable", cause);
        assert_eq!(problem["dispatched"], false);
    }
}
