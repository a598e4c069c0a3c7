//! The part of libibverbs' stable ABI that one-sided writes need, loaded at run time.

use std::ffi::{c_char, c_int, c_uint};
use std::mem::offset_of;
use std::sync::OnceLock;

/// A device, protection domain or completion queue.
pub type Handle = usize;

pub const LOCAL_AND_REMOTE_WRITE: c_int = 3;
pub const PORT_ACTIVE: u32 = 4;
pub const ETHERNET: u8 = 2;
pub const RELIABLE_CONNECTION: u32 = 2;
pub const SIGNALLED: u32 = 2;

/// Each state of a queue pair, with the attributes that the move to it must set.
pub const INIT: (u32, c_int) = (1, 0x39);
pub const READY_TO_RECEIVE: (u32, c_int) = (2, 0x12_9181);
pub const READY_TO_SEND: (u32, c_int) = (3, 0x1_2e01);

/// Posting and polling are inline functions in C, which go through these pointers.
#[repr(C)]
pub struct Context {
    _before: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(Handle, c_int, *mut Completion) -> c_int,
    _between: [usize; 13],
    pub post_send: unsafe extern "C" fn(*mut Qp, *const Write, *mut *const Write) -> c_int,
}

#[repr(C)]
pub struct Mr {
    _before: [u32; 9],
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Qp {
    _before: [u32; 13],
    pub number: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Port {
    pub state: u32,
    _max_mtu: u32,
    pub mtu: u32,
    pub gids: u32,
    _between: [u16; 9],
    pub lid: u16,
    _more: [u8; 10],
    pub link_layer: u8,
    _room_to_grow: [u64; 4],
}

#[derive(Default)]
#[repr(C)]
pub struct QpSetup {
    pub context: usize,
    pub completion_queues: [Handle; 2],
    pub shared_queue: Handle,
    /// Sends, receives, the pieces of each, and inline bytes.
    pub capacity: [u32; 5],
    pub kind: u32,
    pub signal_all: c_int,
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Route {
    pub gid: [u8; 16],
    pub flow_label: u32,
    pub source_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: [u8; 2],
    pub lid: u16,
    pub unused: [u8; 3],
    pub is_global: u8,
    pub port: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct QpAttributes {
    pub state: u32,
    pub current_state: u32,
    pub mtu: u32,
    pub unused: [u32; 4],
    pub peer: u32,
    pub access: u32,
    pub capacity: [u32; 5],
    pub route: Route,
    pub alternate: Route,
    pub more_unused: [u8; 6],
    pub atomics: [u8; 2],
    pub not_ready_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retries: [u8; 2],
    pub rest: [u8; 11],
}

#[repr(C)]
pub struct Piece {
    pub address: usize,
    pub len: u32,
    pub lkey: u32,
}

/// A work request whose opcode is zero, an RDMA write.
#[derive(Default)]
#[repr(C)]
pub struct Write {
    pub id_and_next: [usize; 2],
    pub pieces: *const Piece,
    pub count: c_int,
    pub opcode: u32,
    pub flags: u32,
    pub immediate: u32,
    pub remote_address: u64,
    pub rkey: u32,
    pub rest: [u32; 19],
}

#[derive(Default)]
#[repr(C)]
pub struct Completion {
    _id: u64,
    pub status: u32,
    _rest: [u32; 9],
}

// As `offsetof` and `sizeof` give them for infiniband/verbs.h on 64-bit Linux.
const _: () = {
    assert!(offset_of!(Context, poll_cq) == 96 && offset_of!(Context, post_send) == 208);
    assert!(offset_of!(Mr, lkey) == 36 && offset_of!(Qp, number) == 52);
    assert!(offset_of!(Port, lid) == 34 && offset_of!(Port, link_layer) == 46);
    assert!(offset_of!(QpSetup, kind) == 52 && size_of::<QpSetup>() == 64);
    assert!(offset_of!(Route, lid) == 24 && offset_of!(Route, is_global) == 29 && size_of::<Route>() == 32);
    assert!(offset_of!(QpAttributes, access) == 32 && offset_of!(QpAttributes, route) == 56);
    assert!(offset_of!(QpAttributes, port) == 129 && size_of::<QpAttributes>() == 144);
    assert!(
        offset_of!(Write, remote_address) == 40 && size_of::<Write>() == 128 && size_of::<Completion>() == 48
    );
};

crossdock_cuda::function_table! {
    pub struct Verbs {
        fn ibv_get_device_list(*mut c_int) -> *mut Handle;
        fn ibv_free_device_list(*mut Handle) -> ();
        fn ibv_get_device_name(Handle) -> *const c_char;
        fn ibv_open_device(Handle) -> *mut Context;
        fn ibv_close_device(*mut Context) -> c_int;
        fn ibv_query_port(*mut Context, u8, *mut Port) -> c_int;
        fn ibv_query_gid(*mut Context, u8, c_int, *mut [u8; 16]) -> c_int;
        fn ibv_alloc_pd(*mut Context) -> Handle;
        fn ibv_dealloc_pd(Handle) -> c_int;
        fn ibv_reg_mr(Handle, usize, usize, c_int) -> *mut Mr;
        fn ibv_dereg_mr(*mut Mr) -> c_int;
        fn ibv_create_cq(*mut Context, c_int, usize, Handle, c_int) -> Handle;
        fn ibv_destroy_cq(Handle) -> c_int;
        fn ibv_create_qp(Handle, *mut QpSetup) -> *mut Qp;
        fn ibv_modify_qp(*mut Qp, *const QpAttributes, c_int) -> c_int;
        fn ibv_destroy_qp(*mut Qp) -> c_int;
        fn ibv_wc_status_str(c_uint) -> *const c_char;
    }
}

pub fn get() -> Result<&'static Verbs, String> {
    static VERBS: OnceLock<Result<Verbs, String>> = OnceLock::new();
    let load = || {
        // SAFETY: loading it runs nothing that depends on this process's state.
        let library = unsafe { crossdock_cuda::libloading::Library::new("libibverbs.so.1") };
        Verbs::load(Box::leak(Box::new(library.map_err(|_| "libibverbs.so.1 is not in the image")?)))
    };
    VERBS.get_or_init(load).as_ref().map_err(String::clone)
}
