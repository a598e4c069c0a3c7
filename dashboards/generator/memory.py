"""Whether one group's data takes a slow path, and whether its memory is running out."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .alerts import FULL_SHARE
from .layout import Line, assemble
from .panels import graph, listing
from .queries import CHOSEN

POOL = "memory, numa_node"


def copy_bandwidth(directions: str) -> dict[str, str]:
    copied = CHOSEN.rate("direction", "copy_bytes_total", directions)
    return {"{{direction}}": f"{copied} / ({CHOSEN.rate('direction', 'copy_seconds_total', directions)} > 0)"}


def copies() -> list[Line]:
    return [
        [
            graph(
                "Bytes copied",
                "By where the pointers really were. In a GPU job, copies to and from the host mean staging.",
                "Bps",
                {"{{direction}}": CHOSEN.rate("direction", "copy_bytes_total")},
            ),
            graph(
                "Host copy bandwidth",
                "Bytes over the time spent copying them. Small copies and a far NUMA node lower it.",
                "Bps",
                copy_bandwidth('direction="host_to_host"'),
            ),
            graph(
                "GPU copy bandwidth",
                "Bytes over the time that the GPU measured. Host memory that is not pinned lowers it.",
                "Bps",
                copy_bandwidth('direction=~"host_to_device|device_to_host|device_to_device"'),
            ),
        ]
    ]


def slow_paths() -> list[Line]:
    return [
        [
            graph(
                "Direction mismatches",
                "Buffers that were not on the device that their caller claimed, since the agents started.",
                "none",
                {"buffers": f"sum({CHOSEN.series('copy_direction_mismatches_total')})"},
            ),
            listing(
                "Fallbacks",
                "Ranks that take a slower path than they might. The runbook explains each reason.",
                "none",
                CHOSEN.or_none(f"max by (reason, rank, pod) ({CHOSEN.series('fallback')})", "reason"),
                None,
            ),
            listing(
                "Placement",
                "How host pools got onto their NUMA node. bound and first_touch are there; unknown may be anywhere.",
                "none",
                f"sum by ({POOL}, outcome) ({CHOSEN.series('pool_placement')})",
                "pools",
            ),
        ]
    ]


def pools() -> list[Line]:
    return [
        [
            graph(
                "Host pools against their limit",
                "Memory in use over memory.hostLimit, for the fullest pods.",
                "percentunit",
                {"{{pod}}": f"topk(10, {CHOSEN.host_pool_share()})"},
                FULL_SHARE,
            ),
            graph(
                "Device pools against their limit",
                "Memory in use over memory.deviceLimit, for the fullest ranks.",
                "percentunit",
                {"rank {{rank}}": f"topk(10, {CHOSEN.device_pool_share()})"},
                FULL_SHARE,
            ),
            graph(
                "Failed allocations",
                "Since the agents started.",
                "none",
                {"allocations": f"sum({CHOSEN.series('pool_failures_total')})"},
            ),
        ],
        [
            graph(
                "Pools by NUMA node",
                "What the group's pools have reserved, and the part of that in use.",
                "bytes",
                {
                    "{{memory}} on node {{numa_node}}: {{state}}": (
                        f"sum by ({POOL}, state) ({CHOSEN.series('pool_bytes')})"
                    )
                },
            ),
            graph(
                "Peak use",
                "The most that any one rank has had in use. Unlike the other graphs, it misses no spike.",
                "bytes",
                {"{{memory}} on node {{numa_node}}": f"max by ({POOL}) ({CHOSEN.series('pool_peak_bytes')})"},
            ),
            graph(
                "Largest free block",
                "On the rank where it is smallest. A larger array makes the pool grow, which the limit may refuse.",
                "bytes",
                {"{{memory}} on node {{numa_node}}": f"min by ({POOL}) ({CHOSEN.series('pool_largest_free_bytes')})"},
            ),
        ],
    ]


def build() -> Dashboard:
    sections = {"Copies": copies(), "Slow paths": slow_paths(), "Pools": pools()}
    return assemble("memory", "Copies and memory", __doc__, sections)
