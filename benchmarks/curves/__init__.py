"""GRPO's and DPO's learning curves, ours and TRL's: the parts of beside_trl.py."""
