"""Running a user's own command, to serve it or to tune what it launches.

`command`, `rules` and `report` run in `foretune tune`. `startup`, `tuner` and `worker` run in each of the command's
processes. The two sides share the files of a `session`.
"""
