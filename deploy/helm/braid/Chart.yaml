apiVersion: v2
name: braid
description: Installs the Braid NCCL net plugin on GPU nodes, and exports its counters
type: application
version: 0.3.0
appVersion: 0.3.0
