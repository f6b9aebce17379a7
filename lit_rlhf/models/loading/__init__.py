"""From a model's name to its weights, with any adapter and quantisation."""
