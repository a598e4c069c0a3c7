#!/bin/bash
# etcd, the API server, the controllers, the scheduler and DNS, in one closed network namespace.
. "$(dirname "$0")/lib.sh"
new_netns "$CP_NS"
ip -n "$CP_NS" link add br0 type bridge
ip -n "$CP_NS" link set br0 address 02:00:00:77:00:01 up
ip -n "$CP_NS" addr add "$NET.1/24" dev br0

mkdir -p "$PKI"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=test-ca \
  -addext keyUsage=keyCertSign -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>/dev/null
openssl genrsa -out "$PKI/sa.key" 2048 2>/dev/null
cert apiserver /CN=kube-apiserver "IP:$NET.1,IP:$SVC_NET.1,DNS:kubernetes.default.svc"
identity admin /O=system:masters/CN=admin
identity controller-manager /CN=system:kube-controller-manager
identity scheduler /CN=system:kube-scheduler

# `inside COMMAND` runs in the namespace, with kubectl's and helm's files kept here.
mkdir -p "$STATE/bin"
{
  echo '#!/bin/bash'
  printf 'export KUBECONFIG=%q KUBECACHEDIR=%q no_proxy=\\* NO_PROXY=\\*\n' "$KUBECONFIG" "$STATE/kube-cache"
  printf 'export HELM_%s_HOME=%q\n' CACHE "$STATE/helm" CONFIG "$STATE/helm" DATA "$STATE/helm"
  printf 'exec nsenter %q "$@"\n' "--net=/run/netns/$CP_NS"
} >"$STATE/bin/inside"
for tool in kubectl helm; do
  printf '#!/bin/bash\nexec %q %q "$@"\n' "$STATE/bin/inside" "$TOOLS/bin/$tool" >"$STATE/bin/$tool"
done
chmod +x "$STATE"/bin/*

spawn etcd "$CP_NS" etcd --data-dir "$STATE/etcd" --logger zap \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
# --advertise-address: there is no default route to guess it from.
# --enable-aggregator-routing: call webhook Services at a pod's IP; no kube-proxy runs in this namespace.
spawn apiserver "$CP_NS" kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
  --advertise-address="$NET.1" --service-cluster-ip-range="$SVC_NET.0/24" \
  --tls-cert-file="$PKI/apiserver.crt" --tls-private-key-file="$PKI/apiserver.key" \
  --client-ca-file="$PKI/ca.crt" --authorization-mode=Node,RBAC \
  --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
  --service-account-issuer=https://kubernetes.default.svc \
  --service-account-key-file="$PKI/sa.key" --service-account-signing-key-file="$PKI/sa.key" \
  --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key" \
  --kubelet-certificate-authority="$PKI/ca.crt" --kubelet-preferred-address-types=InternalIP \
  --enable-aggregator-routing --allow-privileged
wait_for 90 k get --raw /readyz

spawn controller-manager "$CP_NS" kube-controller-manager --kubeconfig="$STATE/controller-manager.kubeconfig" \
  --leader-elect=false --secure-port=0 --use-service-account-credentials \
  --service-account-private-key-file="$PKI/sa.key" --root-ca-file="$PKI/ca.crt" \
  --kube-api-qps=200 --kube-api-burst=300 \
  --flex-volume-plugin-dir="$STATE/flex"   # or it creates /usr/libexec/kubernetes
spawn scheduler "$CP_NS" kube-scheduler --kubeconfig="$STATE/scheduler.kubeconfig" --leader-elect=false --secure-port=0
cat >"$STATE/Corefile" <<CONF
cluster.local:53 {
  bind $NET.1
  errors
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG test
  }
}
CONF
spawn coredns "$CP_NS" coredns -conf "$STATE/Corefile"
wait_for 90 k get serviceaccount/default configmap/kube-root-ca.crt
