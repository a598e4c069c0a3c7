//! Asks the kernel where each page of a pool's memory really is.
//!
//! ```text
//! crossdock run -n 2 -- numa_check [--seccomp] [--size BYTES] NODE... [-- COMMAND...]
//! ```
//!
//! Each rank takes an array on every NODE, and the output of an all-to-all from its default pool.
//! `--seccomp` refuses it the calls that a container's default profile does. Rank 0 runs COMMAND while
//! all that memory is held. The exit status is non-zero if a page is not on the node asked for.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::process::{Command, ExitCode};

use crossdock::{Array, Communicator, Element, Limits, Placement};
use crossdock_core::units::parse_bytes;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Options {
    seccomp: bool,
    size: usize,
    nodes: Vec<i32>,
    command: Vec<String>,
}

fn options() -> Result<Options> {
    let mut options = Options { seccomp: false, size: 8 << 20, nodes: Vec::new(), command: Vec::new() };
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        match &word[..] {
            "--seccomp" => options.seccomp = true,
            "--size" => options.size = parse_bytes(&words.next().unwrap_or_default())? as usize,
            "--" => options.command.extend(&mut words),
            node => options.nodes.push(node.parse().map_err(|_| format!("{node:?} is not a node's number"))?),
        }
    }
    Ok(options)
}

/// Makes `mbind` and `move_pages` fail in this thread and those it starts.
fn refuse_numa_calls() -> io::Result<()> {
    let op = |code: u32, k, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let skip_if =
        |call: libc::c_long, skip| op(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, skip);
    let mut filter = [
        op(
            libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
            std::mem::offset_of!(libc::seccomp_data, nr) as u32,
            0,
        ),
        skip_if(libc::SYS_mbind, 2),
        skip_if(libc::SYS_move_pages, 1),
        op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        op(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program points at the filter, and the kernel copies both.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &program) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// How many of the array's pages each node has. A negative node is an errno, for a page that is absent.
fn census(array: &Array) -> io::Result<BTreeMap<i32, usize>> {
    let start = array.address();
    let pages: Vec<usize> = (start..start + array.byte_len()).step_by(rustix::param::page_size()).collect();
    let mut nodes = vec![-1i32; pages.len()];
    // SAFETY: both lists have `pages.len()` entries, and with no target nodes nothing is moved.
    if unsafe {
        libc::syscall(libc::SYS_move_pages, 0, pages.len(), pages.as_ptr(), 0usize, nodes.as_mut_ptr(), 0)
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    let mut counts = BTreeMap::new();
    nodes.into_iter().for_each(|node| *counts.entry(node).or_default() += 1);
    Ok(counts)
}

/// Each array, with the node asked for if there was one.
fn allocate(comm: &Communicator, options: &Options) -> Result<Vec<(Option<i32>, Array)>> {
    if options.seccomp {
        refuse_numa_calls()?;
    }
    // The peers write this one, so it would follow them if it were not placed beforehand.
    let mut arrays = vec![(None, comm.all_to_all(&vec![1u8; comm.size() << 20][..], None)?.0)];
    for &node in &options.nodes {
        arrays.push((
            Some(node),
            comm.empty_on(&[options.size], u8::DTYPE, Placement::numa_node(node.into()))?,
        ));
    }
    Ok(arrays)
}

fn run() -> Result<bool> {
    let (options, comm) = (options()?, crossdock::init()?);
    // In a thread of its own, so that this one stays free to look.
    let arrays = std::thread::scope(|scope| scope.spawn(|| allocate(&comm, &options)).join());
    let (arrays, mut good) = (arrays.map_err(|_| "the allocating thread panicked")??, true);
    for (asked, array) in &arrays {
        let counts = census(array)?;
        good &= counts.len() == 1 && asked.is_none_or(|node| counts.contains_key(&node));
        let pool = asked.map_or("default pool".into(), |node| format!("pool {node}"));
        let found: Vec<String> =
            counts.iter().map(|(node, pages)| format!("{pages} on node {node}")).collect();
        let line = format!(
            "rank {}, {pool}: of {} pages, {}\n",
            comm.rank(),
            counts.values().sum::<usize>(),
            found.join(", ")
        );
        // One write, so that ranks' lines do not mix.
        io::Write::write_all(&mut io::stdout(), line.as_bytes())?;
    }
    comm.barrier(Limits::default())?;
    if let (0, [program, arguments @ ..]) = (comm.rank(), &options.command[..]) {
        good &= Command::new(program).args(arguments).status()?.success();
    }
    comm.barrier(Limits::default())?;
    Ok(good)
}

fn main() -> ExitCode {
    let good = run().inspect_err(|error| eprintln!("numa_check: {error}"));
    if good.is_ok_and(|good| good) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
