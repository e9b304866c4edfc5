"""Where problems come from: a list that the command line gives, or a running program."""
