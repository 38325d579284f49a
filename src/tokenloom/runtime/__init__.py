"""What several of our processes need: logs, signals, children, probes and metrics."""
