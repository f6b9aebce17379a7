"""How any module trains: the loop, the learner, checkpoints and ranks."""
