"""The files that start a plan's fleet: Kubernetes manifests, Compose and Prometheus alerts."""
