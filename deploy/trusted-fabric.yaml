# The profile behind "cluster.sh --trusted-fabric". Use it only on a network that nobody else can
# reach or read. What each kind gives up:
#
#   nccl  Queries and neighbours pass between workers unencrypted and unauthenticated, on ports
#         that NCCL opens. Clients, the scheduler and copies of shards still use mutual TLS.
#   ucx   All of TLS. UCX listens on every interface, whatever --host says, and whoever reaches
#         it can read the data and run code on every host.
mgknn:
  trusted-fabric: true
  allow-unencrypted: true
