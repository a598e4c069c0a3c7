//! `crossdock bench`: times collectives or round trips, and checks every byte outside the timed region.

mod buffer;
mod collective;
mod links;
mod measure;
mod pattern;
mod plan;
mod report;
mod round_trip;

use anyhow::{Result, anyhow};
use crossdock::{Communicator, Device, Init, Limits, Pod};
use crossdock_core::units::parse_bytes;
use crossdock_cuda::Gpu;
use pattern::Splits;
use report::Report;

#[derive(clap::Args, serde::Serialize)]
pub struct Args {
    /// Where the arrays are
    #[arg(long, default_value = "cpu")]
    device: Hardware,
    /// Bytes in each rank's input, such as 4K, 4KiB or 16Mi, rounded down to a multiple of 8
    #[arg(long, default_value = "256,4Ki,64Ki,1Mi,16Mi", value_delimiter = ',', value_parser = parse_size)]
    #[serde(skip)]
    sizes: Vec<usize>,
    /// Whose memory the arrays are in
    #[arg(
        long,
        default_value = "pool",
        default_value_if("call", clap::builder::ArgPredicate::IsPresent, "plain")
    )]
    buffers: Buffers,
    /// How each input is shared out
    #[arg(
        long,
        default_value = "uneven",
        default_value_if("call", clap::builder::ArgPredicate::IsPresent, "equal")
    )]
    splits: Splits,
    /// Time writing the input and reading the output with each call; on a GPU, a kernel before each call
    #[arg(long)]
    touch: bool,
    /// Keep going for at least this long, over all sizes [default: 0.2 for each size]
    #[arg(long, value_parser = parse_seconds)]
    #[serde(skip)]
    seconds: Option<f64>,
    /// Sleep this long before each call, untimed, to play a late rank
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    #[serde(skip)]
    delay: Option<f64>,
    /// Also time each pair of ranks alone, at the largest size
    #[arg(long)]
    #[serde(skip)]
    links: bool,
    /// In place of the all-to-all, time a send and its answer between ranks 0 and 1, 2 and 3, and so on
    #[arg(long, conflicts_with_all = ["splits", "touch", "delay", "links"])]
    round_trip: bool,
    /// Time this collective on plain host arrays, with a barrier before each call. A size is its larger array's
    #[arg(long, conflicts_with_all = ["device", "buffers", "splits", "touch", "delay", "links", "round_trip", "plan"])]
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<collective::Collective>,
    /// Time a plan's calls, whose splits are on the device. Its own output takes the place of the pool's
    #[arg(long, conflicts_with_all = ["round_trip", "delay", "links"])]
    plan: Option<Launch>,
    /// Make all of a pod's ranks threads of its first process, so that they run side by side on one GPU
    #[arg(long)]
    threads: bool,
    /// Print one JSON object
    #[arg(long)]
    #[serde(skip)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Hardware {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Buffers {
    /// Input and output in the pool
    Pool,
    /// Input and output in ordinary memory
    Plain,
    /// Input in ordinary memory, output from the pool
    Mixed,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Launch {
    /// One call at a time
    Eager,
    /// Replayed from a CUDA graph
    Graph,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.strip_suffix('B').unwrap_or(unit) {
        // Kubernetes has no K, and other benchmarks mean this by it.
        "K" => "Ki",
        unit => unit,
    };
    match parse_bytes(&format!("{}{unit}", number.trim_end()))? {
        ..8 => Err("the least size is 8 bytes".into()),
        bytes => Ok(bytes as usize / 8 * 8),
    }
}

fn parse_seconds(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|seconds| (0.0..=1e6).contains(seconds))
        .ok_or_else(|| "give a number from 0 to 1000000".into())
}

pub fn run(args: &Args) -> Result<()> {
    if !args.threads {
        return as_rank(args, crossdock::init()?);
    }
    if std::env::var("LOCAL_RANK").is_ok_and(|rank| rank != "0") {
        return Ok(());
    }
    let ranks = Pod::describe(Limits::default())?.spec.ranks_per_pod;
    std::thread::scope(|scope| {
        let start = |rank: u32| {
            let init =
                move || Init { local_rank: Some(rank.into()), ignore_launcher: true, ..Init::default() };
            scope.spawn(move || match init().join() {
                Err(error) if crossdock::exit_code(&error) == Some(0) => Ok(()),
                joined => as_rank(args, joined?),
            })
        };
        let threads: Vec<_> = (0..ranks).map(start).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a rank's thread failed"))?)
    })
}

fn as_rank(args: &Args, comm: Communicator) -> Result<()> {
    let device = match args.device {
        Hardware::Cpu => Device::Cpu,
        Hardware::Cuda => Device::Cuda(comm.rank() as u32 % Gpu::count()?.max(1)),
    };
    let seconds = args.seconds.map_or(0.2, |seconds| seconds / args.sizes.len() as f64);
    let mut report = Report::new(&comm, args);
    let measure = match args.plan {
        Some(_) => plan::measure,
        None if args.round_trip => round_trip::measure,
        None if args.call.is_some() => collective::measure,
        None => measure::measure,
    };
    for &bytes in &args.sizes {
        report.progress(bytes);
        report.add(&comm, bytes, &measure(&comm, args, device, bytes, seconds)?)?;
    }
    if !comm.spec().assignments.is_empty() && args.call.is_none() {
        let bytes = args.sizes.iter().copied().min().unwrap_or(8);
        let subgroup = comm.subgroup()?;
        report.add_subgroups(&comm, bytes, &measure(&subgroup, args, device, bytes, 0.0)?)?;
    }
    if args.links {
        report.links =
            links::Links::measure(&comm, args, device, args.sizes.iter().copied().max().unwrap_or(8))?;
    }
    if comm.rank() == 0 {
        crate::print(&if args.json { serde_json::to_string(&report)? } else { report.to_string() })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_as_people_write_them() {
        let read = |texts: &[&str]| texts.iter().map(|text| super::parse_size(text).ok()).collect::<Vec<_>>();
        assert_eq!(read(&["4096", "4096B", "4Ki", "4KiB", " 4 KiB", "4K", "4KB"]), [Some(4096); 7]);
        assert_eq!(read(&["1M", "1MB", "1000k", "1000kB", "1e6"]), [Some(1_000_000); 5]);
        assert_eq!(read(&["", "K", "4KiBB", "4X", "-4K"]), [None; 5]);
    }
}
