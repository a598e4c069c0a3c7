// Runs a command in a network namespace of its own, where each packet to 127.0.0.1 leaves through a TUN device and
// comes back MICROSECONDS later. That is what netem would do, on kernels that lack it. It keeps three cores busy.
// usage: delay_line MICROSECONDS COMMAND...    It needs root, and iproute2's `ip`.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { VIRTIO_HEADER = 10, SLOTS = 256, SLOT = 66 << 10 };

static const char *SETUP =
    "ip link set lo up && ip link set delay mtu 9000 txqueuelen 10000 up && cd /proc/sys/net/ipv4/conf &&"
    "echo 1 | tee delay/route_localnet delay/accept_local >/dev/null && echo 0 | tee all/rp_filter delay/rp_filter >/dev/null &&"
    "ip route add 127.0.0.1 dev delay src 127.0.0.1 table 100 && ip rule add pref 10 iif lo lookup 100 &&"
    "ip rule add pref 20 lookup local && ip rule del pref 0";

// One for each direction of a connection, since a write also runs the receiver's side of TCP.
static struct line {
    struct { unsigned char *bytes; long len; double due; } packets[SLOTS];
    _Alignas(64) atomic_ulong taken;
    _Alignas(64) atomic_ulong given;
} lines[2];
static int tun;
static double delay;

static void need(int ok, const char *what) {
    if (!ok) fprintf(stderr, "delay_line: %s failed: %m\n", what), exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void *take(void *unused) {
    for (unsigned char *bytes = malloc(SLOT);;) {
        long len = read(tun, bytes, SLOT);
        if (len <= 0) {
            sched_yield();
            continue;
        }
        unsigned char *ports = bytes + VIRTIO_HEADER + (bytes[VIRTIO_HEADER] & 15) * 4;
        struct line *line = &lines[memcmp(ports, ports + 2, 2) < 0];
        double due = now() + delay;
        while (line->taken - line->given == SLOTS) sched_yield();
        __auto_type packet = &line->packets[line->taken % SLOTS];
        unsigned char *spare = packet->bytes ? packet->bytes : malloc(SLOT);
        packet->bytes = bytes, packet->len = len, packet->due = due, bytes = spare;
        line->taken++;
    }
}

static void *give(void *own) {
    for (struct line *line = own;; line->given++) {
        __auto_type packet = &line->packets[line->given % SLOTS];
        while (line->given == line->taken || now() < packet->due) sched_yield();
        need(write(tun, packet->bytes, packet->len) == packet->len, "passing a packet on");
    }
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    delay = atof(argv[1]);
    need(!unshare(CLONE_NEWNET), "making a network namespace");
    struct ifreq device = {.ifr_name = "delay", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    need((tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC)) >= 0 && !ioctl(tun, TUNSETIFF, &device), "making a TUN device");
    // As a NIC does, it takes 64 KiB at a time and wants no checksums.
    need(!ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4), "setting its offloads");
    need(!system(SETUP), "routing through it");
    pid_t child = fork();
    if (!child) execvp(argv[2], argv + 2), need(0, argv[2]);
    pthread_t thread;
    need(child > 0 && !pthread_create(&thread, NULL, take, NULL), "starting");
    for (int way = 0; way < 2; way++) need(!pthread_create(&thread, NULL, give, &lines[way]), "starting");
    int status;
    need(waitpid(child, &status, 0) == child, "waiting");
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
