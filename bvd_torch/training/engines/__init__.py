"""The ways to take training steps for a block of members, and the checks that hold them to the loop."""
