"""A tuning run.

`plan` lists the problems, `agenda` puts them in order, by `ranges` and `budget` if there are any, and `scheduler` hands
them to a `DeviceTuner` for each device, here or on a Ray `cluster`. `problem` does one `task`, with its study in a
`journal` and its measurements taken by a `worker`. `output_file` saves each winner, `learning` makes a rule of each
kernel's winners, and `summary` prints the results.
"""
