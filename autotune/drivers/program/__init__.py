"""Running a user's own command, to serve it or to tune what it launches.

`tuning`, `command`, `outcomes` and `rules` run in `foretune tune`. The rest run in each of the command's processes,
which may be on other machines. The two sides share the files of a `session`.
"""
