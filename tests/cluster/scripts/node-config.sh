#!/bin/bash
# node-config.sh N: writes the identities and configuration files of node N.
. "$(dirname "$0")/lib.sh"
n=$1 node=node$1 ip=$NET.1$1 dir=$STATE/node$1
mkdir -p "$dir"/{lib,log,cni}

identity "$node" "/O=system:nodes/CN=system:node:$node" "IP:$ip"
identity "$node-proxy" /CN=system:kube-proxy

cat >"$dir/cni/10-bridge.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "subnet": "$POD_NET.$n.0/24"}}]}
JSON
cat >"$dir/containerd.toml" <<TOML
version = 2
[grpc]
  address = "$dir/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
  path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # root in a container may lack CAP_SYS_RESOURCE: never ask for a negative score
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$dir/cni"
TOML
cat >"$dir/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$dir/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
oomScoreAdj: 0
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/$node.crt
tlsPrivateKeyFile: $PKI/$node.key
clusterDNS: [$NET.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
# The disk is shared and may be nearly full; a collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML
cat >"$dir/kube-proxy.yaml" <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $STATE/$node-proxy.kubeconfig}
mode: iptables
clusterCIDR: $POD_NET.0.0/16
oomScoreAdj: 0
conntrack: {maxPerCore: 0}   # leave the host-wide nf_conntrack_max alone
YAML
