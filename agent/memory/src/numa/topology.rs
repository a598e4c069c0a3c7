//! The machine's nodes as sysfs describes them, and what this process's cpuset leaves of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crossdock_core::{Error, NumaNode, Result};

#[derive(Debug)]
struct Node {
    /// Those that this process may run on.
    cpus: Vec<usize>,
    has_memory: bool,
    allowed: bool,
    /// To every node, in the order of their numbers.
    distances: Vec<u32>,
}

#[derive(Debug)]
pub struct Topology {
    root: PathBuf,
    nodes: BTreeMap<NumaNode, Node>,
}

/// Reads the kernel's `0-3,8` form.
fn parse_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(1 << 16))
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

impl Topology {
    /// Reads `sys` and `proc` under `root`. A kernel that shows no nodes has one, node 0.
    pub fn read(root: &Path) -> Self {
        let text = |path: &str| std::fs::read_to_string(root.join(path)).ok();
        let list =
            |name: &str| text(&format!("sys/devices/system/node/{name}")).map(|text| parse_list(&text));
        let status = text("proc/self/status").unwrap_or_default();
        let allowed = |key: &str| status.lines().find_map(|line| line.strip_prefix(key)).map(parse_list);
        let (cpus, mems, with_memory) =
            (allowed("Cpus_allowed_list:"), allowed("Mems_allowed_list:"), list("has_memory"));
        let among = |set: &Option<Vec<usize>>, n: &usize| set.as_ref().is_none_or(|set| set.contains(n));
        let node = |number: usize| {
            let distances =
                text(&format!("sys/devices/system/node/node{number}/distance")).unwrap_or_default();
            let own = list(&format!("node{number}/cpulist")).unwrap_or_default();
            let node = Node {
                cpus: own.into_iter().filter(|cpu| among(&cpus, cpu)).collect(),
                has_memory: among(&with_memory, &number),
                allowed: among(&mems, &number),
                distances: distances
                    .split_whitespace()
                    .filter_map(|distance| distance.parse().ok())
                    .collect(),
            };
            (NumaNode(number as u32), node)
        };
        let online = list("online").filter(|nodes| !nodes.is_empty()).unwrap_or(vec![0]);
        Self { root: root.into(), nodes: online.into_iter().map(node).collect() }
    }

    /// The node of a PCI device such as `0000:3B:00.0`, unless the firmware gives -1.
    pub fn node_of_device(&self, bus_id: &str) -> Option<NumaNode> {
        let path = self.root.join("sys/bus/pci/devices").join(bus_id.to_lowercase()).join("numa_node");
        let node = NumaNode(std::fs::read_to_string(path).ok()?.trim().parse().ok()?);
        self.nodes.contains_key(&node).then_some(node)
    }

    /// Where a rank's memory goes: on its GPU's node, or else that of most of its CPUs, the one it runs on
    /// breaking a tie. If that node has no memory for it, the nearest that has.
    pub fn default_node(&self, gpu: Option<NumaNode>, current_cpu: usize) -> NumaNode {
        let busiest = self
            .nodes
            .iter()
            .rev()
            .max_by_key(|(_, node)| (node.cpus.len(), node.cpus.contains(&current_cpu)));
        let wanted = gpu.or(busiest.map(|(number, _)| *number)).unwrap_or_default();
        let distance =
            |index: usize| self.nodes.get(&wanted).and_then(|node| node.distances.get(index).copied());
        let usable = self.nodes.iter().enumerate().filter(|(_, (_, node))| node.has_memory && node.allowed);
        let nearest = usable.min_by_key(|(index, (number, _))| (**number != wanted, distance(*index)));
        nearest.map_or(wanted, |(_, (number, _))| *number)
    }

    /// Checks a node that a caller asked for by number.
    pub fn check(&self, number: i64) -> Result<NumaNode> {
        let found = u32::try_from(number).ok().and_then(|number| self.nodes.get_key_value(&NumaNode(number)));
        let cause = match found {
            None => "does not exist",
            Some((_, node)) if !node.has_memory => "has no memory",
            Some((_, node)) if !node.allowed => "is outside this container's cpuset",
            Some((number, _)) => return Ok(*number),
        };
        let usable: Vec<String> = self.usable().map(|node| node.to_string()).collect();
        Err(Error::other(format!("NUMA node {number} {cause}; the usable nodes are: {}", usable.join(", "))))
    }

    pub fn usable(&self) -> impl Iterator<Item = NumaNode> {
        self.nodes.iter().filter(|(_, node)| node.has_memory && node.allowed).map(|(number, _)| *number)
    }

    /// The bytes that are free on `node` now, or that the kernel can free without killing anything.
    pub(crate) fn available(&self, node: NumaNode) -> Option<u64> {
        let path = self.root.join(format!("sys/devices/system/node/node{node}/meminfo"));
        let text = std::fs::read_to_string(path).ok()?;
        let bytes = |name: &str| {
            let value = text.lines().find_map(|line| Some(line.split_once(name)?.1))?;
            Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
        };
        [" MemFree:", " Active(file):", " Inactive(file):", " SReclaimable:"].into_iter().map(bytes).sum()
    }

    pub(crate) fn cpus(&self, node: NumaNode) -> &[usize] {
        self.nodes.get(&node).map_or(&[], |node| &node.cpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nodes 0, 2 and 8 with two CPUs each. Node 2 has no memory, and is nearest to node 8.
    fn machine(cpus: &str, mems: &str) -> (tempfile::TempDir, Topology) {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        write("sys/devices/system/node/online", "0,2,8");
        write("sys/devices/system/node/has_memory", "0,8");
        for (node, cpus, distances) in
            [(0, "0-1", "10 30 20"), (2, "2-3", "30 10 12"), (8, "4-5", "20 12 10")]
        {
            write(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
            write(&format!("sys/devices/system/node/node{node}/distance"), distances);
        }
        write("sys/bus/pci/devices/0000:3b:00.0/numa_node", "8");
        write("sys/bus/pci/devices/0000:5e:00.0/numa_node", "-1");
        write(
            "sys/devices/system/node/node8/meminfo",
            "Node 8 MemTotal: 900 kB\nNode 8 MemFree:   1 kB\nNode 8 Active(file): 20 kB\n\
             Node 8 Inactive(file): 300 kB\nNode 8 SReclaimable: 4 kB",
        );
        write("proc/self/status", &format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}"));
        let topology = Topology::read(root.path());
        (root, topology)
    }

    #[test]
    fn the_gpus_node_comes_before_the_cpus() {
        let (_root, topology) = machine("0-5", "0,8");
        assert_eq!(topology.default_node(topology.node_of_device("0000:3B:00.0"), 0), NumaNode(8));
        assert_eq!(topology.node_of_device("0000:5E:00.0"), None);
        assert_eq!([0, 5].map(|cpu| topology.default_node(None, cpu)), [NumaNode(0), NumaNode(8)]);
    }

    #[test]
    fn a_node_without_usable_memory_gives_way_to_the_nearest() {
        assert_eq!(machine("2-3", "0,8").1.default_node(None, 2), NumaNode(8));
        assert_eq!(machine("4-5", "0").1.default_node(Some(NumaNode(8)), 4), NumaNode(0));
    }

    #[test]
    fn a_node_that_cannot_be_used_is_named_with_its_cause() {
        let (_root, topology) = machine("0-1", "0");
        let cause = |node| topology.check(node).unwrap_err().message;
        assert_eq!(cause(1), "NUMA node 1 does not exist; the usable nodes are: 0");
        assert!(cause(-1).starts_with("NUMA node -1 does not exist"));
        assert!(cause(2).contains("has no memory") && cause(8).contains("cpuset"));
    }

    #[test]
    fn a_nodes_caches_count_as_available() {
        let (_root, topology) = machine("0-5", "0,8");
        assert_eq!([8, 0].map(|node| topology.available(NumaNode(node))), [Some(325 << 10), None]);
    }

    #[test]
    fn a_kernel_without_numa_has_node_0() {
        let topology = Topology::read(tempfile::tempdir().unwrap().path());
        assert_eq!((topology.default_node(None, 3), topology.check(0)), (NumaNode(0), Ok(NumaNode(0))));
    }
}
