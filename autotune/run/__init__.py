"""A tuning run.

`plan` lists the problems, and `scheduler` hands them to a `DeviceTuner` for each device, here or on a Ray `cluster`.
`problem` searches one of them, with its study in a `journal` and its measurements taken by a `worker`. `output_file`
saves each winner, and `summary` prints the results.
"""
