"""Tuning the problems that the command line names.

`plan` lists them, `agenda` puts them in order, and `scheduler` hands them to the devices. A `local` device runs the
loop in a worker process, and a `cluster` has such a device in each Ray actor.
"""
