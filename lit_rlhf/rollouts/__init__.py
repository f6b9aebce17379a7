"""Where rollouts come from: samplers, the collector that scores them, and an offline corpus."""
