apiVersion: v2
name: braid
description: Installs the Braid NCCL net plugin on GPU nodes, and exports its counters
type: application
version: 0.3.0
appVersion: 0.3.0
# The first with admission policies, and with the node's name in a pod's token. "-0" admits GKE's suffixes.
kubeVersion: ">=1.30.0-0"
