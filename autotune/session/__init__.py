"""The tuning loop, which both drivers run.

A `task` goes through `search`, in the process that has the device. Its outcome goes to the `output_file`, to the run's
`folder` so that the run can resume, and to the `report`. `learning` makes a rule of each kernel's winners.
"""
