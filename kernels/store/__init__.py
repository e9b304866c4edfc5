"""The released names for reading and saving files from Python. The code is in `configs`."""

from foretune.kernels.configs.config_file import ConfigFile, check_can_save, read_config_file, save_entries
from foretune.kernels.configs.entry import Entry, Fault
from foretune.kernels.configs.workload import add_to_workload, read_workload

__all__ = [
    "ConfigFile",
    "Entry",
    "Fault",
    "add_to_workload",
    "check_can_save",
    "read_config_file",
    "read_workload",
    "save_entries",
]
