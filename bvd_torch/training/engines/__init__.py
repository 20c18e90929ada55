"""The ways to take training steps for a block of members."""
