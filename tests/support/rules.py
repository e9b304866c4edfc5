"""Files with made-up rules."""

from dataclasses import replace

from foretune.autotune.sampler.rules import make_rule
from foretune.kernels.configs.config_file import save_entries, update_config_file, with_rule
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind
from foretune.kernels.spec import knobs_key


def save_tuned(folder, model, key, configs, times, torch_us=None, ranges=(), checked=None, **provenance):
    """Save what tuning would, given each config's time at each shape. `ranges` are pairs of shapes."""
    entries, ratios, key = [], {}, key if isinstance(key, Kind) else Kind(*key)
    for shape, row in times.items():
        best, torchs = min(row), (torch_us or {}).get(shape)
        use = "torch" if torchs and torchs < best else "kernel"
        entries.append(
            Entry(key.at(shape), configs[row.index(best)], use, best, None, torchs, checked=checked, **provenance)
        )
        ratios[shape] = {knobs_key(config): time / best for config, time in zip(configs, row, strict=True)}
    path = save_entries(folder, model, entries)
    rule = make_rule(key, ratios, map(knobs_key, configs), {entry.problem.shape: entry for entry in entries})
    rule = replace(rule, ranges=tuple(SizeRange(*ends) for ends in ranges), **provenance)
    update_config_file(folder, model, lambda file: with_rule(file, key, rule))
    return path
