apiVersion: v2
name: capve
description: Cluster API provider for Proxmox VE, and VMs outside any cluster
kubeVersion: ">=1.33.0-0"
