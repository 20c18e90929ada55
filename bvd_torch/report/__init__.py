"""Tables and figures of runs laid out on a grid."""
